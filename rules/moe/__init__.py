"""Finds mixture-of-experts layers: cores, routers, and the forms that join them."""
