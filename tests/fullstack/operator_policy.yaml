# An `operator` sees the agents and what they host, but only the routers of its own project.
get_agent: rule:context_is_admin or role:operator
get_l3-agents: rule:context_is_admin or role:operator
get_l3-routers: rule:context_is_admin or role:operator
