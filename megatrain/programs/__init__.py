"""What the runtime can be asked to do. A program is a route through the units, and a head."""
