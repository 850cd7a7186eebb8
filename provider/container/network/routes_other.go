//go:build !linux

package network

import (
	"errors"

	"github.com/vkubelet/vkubelet/provider"
)

// InspectRoutes says how the host's routes stand, and changes nothing.
func InspectRoutes(provider.Topology) (provider.Routing, error) {
	return provider.Routing{}, errors.New("routes to pods need Linux")
}
