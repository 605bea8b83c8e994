"""Tree ensembles: by masks for small trees and many rows, and otherwise by walks."""
