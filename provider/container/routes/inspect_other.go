//go:build !linux

package routes

import (
	"errors"

	"github.com/vkubelet/vkubelet/provider"
)

// Inspect says how the host's routes stand, and changes nothing.
func Inspect(provider.Topology) (provider.Routing, error) {
	return provider.Routing{}, errors.New("routes to pods need Linux")
}
