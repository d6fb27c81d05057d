"""The export formats of annotation tools and public datasets, one reader each."""
