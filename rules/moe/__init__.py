"""Finds mixture-of-experts layers: expert MLPs, routers, and the forms that join them."""
