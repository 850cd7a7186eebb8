//go:build linux

package container

import (
	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

// UsesNetworkAddOn implements provider.NetworkChecker.
func (s *Settings) UsesNetworkAddOn() bool { return !bool(s.Network.Bridge) }

// CheckNetworkAddOn implements provider.NetworkChecker.
func (s *Settings) CheckNetworkAddOn() error { return s.Network.CheckAddOn() }

// CheckPod implements provider.PodChecker. It leaves out the refusals that depend on the host.
func (s *Settings) CheckPod(pod *v1.Pod) error {
	refused := podspec.ContainerProvider().Refusals(pod)
	return refused.Join(sysctls.Check(pod, s.UnsafeSysctls))
}
