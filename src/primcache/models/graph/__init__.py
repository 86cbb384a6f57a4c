"""Reading and changing the nodes of the graph that Dynamo hands to the backend."""
