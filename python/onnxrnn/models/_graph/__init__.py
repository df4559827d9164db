"""The FX graph under construction, and what is known of its values."""
