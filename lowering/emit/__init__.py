"""The emitters, which turn a fused group or an irregular op into a tiled kernel."""
