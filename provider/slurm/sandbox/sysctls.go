//go:build linux

package sandbox

import (
	"errors"
	"fmt"

	v1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/node/util/sysctl"

	"github.com/vkubelet/vkubelet/provider/supervisor"
	"github.com/vkubelet/vkubelet/provider/supervisor/sysctls"
)

// pingGroups takes only groups that the user namespace has. All containers have that one, so either all may ping or none.
const pingGroups = "net.ipv4.ping_group_range"

func (s *Sandbox) setSysctls(pod *v1.Pod) error {
	mayPing := true
	var others []v1.Sysctl
	for _, asked := range supervisor.PodSecurity(pod).Sysctls {
		var first, last uint32
		if _, err := fmt.Sscan(asked.Value, &first, &last); err == nil && sysctl.NormalizeName(asked.Name) == pingGroups {
			mayPing = first <= last
		} else {
			others = append(others, asked)
		}
	}
	if !pod.Spec.HostNetwork && !s.options.Site.HostNetwork {
		// Even a container's root has no capability in the pod's network namespace.
		err := sysctls.Write("net.ipv4.ip_unprivileged_port_start", "0")
		if mayPing {
			err = errors.Join(err, sysctls.Write(pingGroups, "0 0"))
		}
		if err != nil {
			s.options.Log.Warn("the pod may be unable to ping or to listen below port 1024", "error", err)
		}
	}
	for _, asked := range others {
		if err := sysctls.Write(sysctl.NormalizeName(asked.Name), asked.Value); err != nil {
			return fmt.Errorf("set sysctl %q to %q: %w", asked.Name, asked.Value, err)
		}
	}
	return nil
}
