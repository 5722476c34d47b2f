"""Who may reach what: names, addresses, rules and the decisions that follow from them."""
