"""The compiler: StableHLO in, a `Program` for the chip out. `pipeline` lists the passes in order."""
