// Package link is an agent's end of the gateway: it keeps a connection for each Node, and serves its streams.
package link
