//go:build !linux

package container

import (
	"context"
	"fmt"

	"github.com/vkubelet/vkubelet/provider"
)

// CheckHost implements provider.HostChecker.
func (*Settings) CheckHost() error {
	return fmt.Errorf("the container provider needs Linux; %w", provider.Fix("on this system, set VKUBELET_PROVIDER=process"))
}

// Open implements provider.Settings.
func (s *Settings) Open(context.Context, provider.Host) (provider.Provider, error) {
	return nil, s.CheckHost()
}
