"""Pictures for notebooks, as SVG that needs neither a script nor a network."""
