"""Models that are declared once on a master: storing them, placing their replicas and rolling them out."""
