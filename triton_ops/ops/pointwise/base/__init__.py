"""How a pointwise op is declared, typed, checked and planned."""
