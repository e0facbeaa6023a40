"""From a captured call to running code: trace, link, cache."""
