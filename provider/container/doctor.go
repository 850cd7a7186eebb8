//go:build linux

package container

import (
	"context"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

// UsesNetworkAddOn implements provider.NetworkChecker.
func (s *Settings) UsesNetworkAddOn() bool { return !bool(s.Network.Bridge) }

// CheckNetworkAddOn implements provider.NetworkChecker.
func (s *Settings) CheckNetworkAddOn() error { return s.Network.CheckAddOn() }

// Inspect implements provider.Inspector.
func (s *Settings) Inspect(ctx context.Context) []provider.Finding {
	return append(s.inspectHandlers(ctx), s.inspectUsers(ctx))
}

// CheckPod implements provider.PodChecker. It leaves out the refusals that depend on the host.
func (s *Settings) CheckPod(pod *v1.Pod) error {
	refused := podspec.ContainerProvider().Refusals(pod)
	return refused.Join(sysctls.Check(pod, s.UnsafeSysctls))
}
