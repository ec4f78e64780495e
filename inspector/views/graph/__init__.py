"""The Graph tab: groups, pictures, listings, and the links between its panes."""
