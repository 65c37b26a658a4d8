"""The libraries that Serrate is measured against."""
