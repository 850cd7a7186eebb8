// Package routes keeps this host's routes to the pods of other nodes, for a cluster whose
// nodes share a subnet and use the bridge of package network. It marks its routes with a
// protocol number of its own, and never changes a route that lacks the mark.
package routes
