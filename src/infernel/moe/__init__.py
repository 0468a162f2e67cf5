"""Mixture of experts: routing, sorting, row movement and the experts' GEMMs."""
