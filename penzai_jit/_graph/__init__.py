"""Graphs (jaxprs without constants): how to key, rewrite, cut and transform them."""
