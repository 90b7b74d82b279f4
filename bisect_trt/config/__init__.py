"""The settings of a build, and how each tool spells them."""
