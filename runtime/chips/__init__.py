"""The chips that ship with xpujax, one TOML file each."""
