//go:build !linux

package container

import (
	"context"
	"errors"

	"github.com/vkubelet/vkubelet/provider"
)

// Check says what the host lacks for this provider.
func (Options) Check() error {
	return errors.New("the container provider needs Linux; on this system, set VKUBELET_PROVIDER=process")
}

// Opener returns the container provider.
func Opener(options Options) provider.Open {
	return func(context.Context, provider.Host) (provider.Provider, error) { return nil, options.Check() }
}
