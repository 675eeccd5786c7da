"""The drivers, behind one seam. Importing this package loads none of them."""
