package cluster

import (
	"context"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider/cluster/remoteapi"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

// A pod's FQDN comes from /etc/hosts, where the remote kubelet would put the remote
// namespace. So a pod with a subdomain gets that file from its own Secret.
//
// The file holds the pod's address, which is known only once the sandbox exists, and no
// container may start before. Until then the volume has a barrier too: a file that stands in
// the way of an earlier mount's subPath. The kubelet cannot prepare that mount, and tries again.
//
// The barrier is not in the way of the hosts file itself. The kubelet can turn a file into a
// directory only by recreating the volume, and a container that starts meanwhile finds it empty.
const (
	hostsPath   = "/etc/hosts"
	barrierPath = "/.virtual-kubelet"
	hostsVolume = "virtual-kubelet-etc-hosts"

	// These are keys of the Secret, and files of the volume.
	hostsKey, barrierKey = "hosts", "barrier"

	// hostsAddressesKey annotates the remote pod with the addresses that its file was given.
	hostsAddressesKey = remoteapi.KeyPrefix + "hosts-addresses"

	reasonAddressChanged = "RemoteAddressChanged"
)

func hasFullName(home *v1.Pod) bool {
	return home.Spec.Subdomain != "" && home.Spec.HostnameOverride == nil && !home.Spec.HostNetwork
}

// needsHosts reports whether the pod needs the volume, on a node with the given labels. One that awaits its address needs the barrier.
func needsHosts(home *v1.Pod, nodeSelector map[string]string, awaitsAddress bool) bool {
	return (hasFullName(home) || awaitsAddress) && nodeSelector[v1.LabelOSStable] != string(v1.Windows)
}

func hasHosts(remote *v1.Pod) bool { return podspec.Volume(remote, hostsVolume).Projected != nil }

// mountHosts adds the volume, from the named Secret. With a full name, each container that does not mount
// its own file gets ours, and the barrier. If the pod awaits its address, all get the barrier.
func mountHosts(remote *v1.Pod, secret string, fullName, awaitsAddress bool) {
	from := v1.LocalObjectReference{Name: secret}
	remote.Spec.Volumes = append(remote.Spec.Volumes, v1.Volume{Name: hostsVolume, VolumeSource: v1.VolumeSource{Projected: &v1.ProjectedVolumeSource{
		Sources: []v1.VolumeProjection{
			// A required key keeps the kubelet from mounting the volume empty, before it has seen the Secret.
			{Secret: &v1.SecretProjection{LocalObjectReference: from, Items: []v1.KeyToPath{{Key: hostsKey, Path: hostsKey}}}},
			{Secret: &v1.SecretProjection{LocalObjectReference: from, Items: []v1.KeyToPath{{Key: barrierKey, Path: barrierKey}}, Optional: new(true)}},
		},
	}}})
	for _, container := range podspec.Containers(remote) {
		file := fullName && !slices.ContainsFunc(container.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.MountPath == hostsPath })
		if file || awaitsAddress {
			container.VolumeMounts = append(container.VolumeMounts, v1.VolumeMount{Name: hostsVolume, MountPath: barrierPath, SubPath: barrierKey + "/passed"})
		}
		if file {
			container.VolumeMounts = append(container.VolumeMounts, v1.VolumeMount{Name: hostsVolume, MountPath: hostsPath, SubPath: hostsKey})
		}
	}
}

// mountsHostsFile is false for a pod that has only the barrier.
func mountsHostsFile(remote *v1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(remote.Spec.InitContainers, remote.Spec.Containers), func(container v1.Container) bool {
		return slices.ContainsFunc(container.VolumeMounts, func(mount v1.VolumeMount) bool { return mount.Name == hostsVolume && mount.MountPath == hostsPath })
	})
}

// hostsData is the file's part of the pod's own Secret.
func hostsData(home *v1.Pod, clusterDomain string, addresses []string) map[string][]byte {
	if len(addresses) == 0 {
		return map[string][]byte{hostsKey: {}, barrierKey: {}}
	}
	short := podspec.Hostname(home)
	// The last is the hostname where the remote cluster cannot give it dots.
	names := slices.Compact([]string{podspec.FQDN(home, clusterDomain), short, remoteapi.DNSLabel(short, validation.DNS1123LabelMaxLength)})
	return map[string][]byte{hostsKey: podspec.HostsFile(home, addresses, names)}
}

// hostsAddresses returns the addresses that the remote pod's file was written with.
func hostsAddresses(remote *v1.Pod) []string {
	return strings.Fields(remote.Annotations[hostsAddressesKey])
}

// hostsOutdated reports whether the pod has a new sandbox, with another address than its file gives.
func hostsOutdated(remote *v1.Pod) bool {
	written, current := hostsAddresses(remote), addressesOf(remote)
	return len(written) > 0 && len(current) > 0 && !slices.Equal(written, current) && mountsHostsFile(remote)
}

// hostsNeedSync reports whether the remote pod has an address that its file was not written with.
func hostsNeedSync(remote *v1.Pod) bool {
	return hasHosts(remote) && len(remote.Status.PodIPs) > 0 && !slices.Equal(hostsAddresses(remote), addressesOf(remote))
}

// syncHosts records the pod's first address, which causes the file to be written. A container
// keeps the file that it started with, so a pod whose address has changed since is ended.
func (s *podSync) syncHosts(ctx context.Context) error {
	switch remote := s.pod.remote; {
	case !hostsNeedSync(remote):
		return nil
	case hostsOutdated(remote):
		return s.cluster.deletePod(ctx, remote, nil)
	default:
		return s.annotate(ctx, hostsAddressesKey, strings.Join(addressesOf(remote), " "))
	}
}

// isBarrierMessage reports whether a kubelet's message is about the barrier, and so is expected.
func isBarrierMessage(message string) bool { return strings.Contains(message, hostsVolume) }

// hideHostsVolume removes the two mounts, and the barrier's error, from a container's status.
func hideHostsVolume(status *v1.ContainerStatus) {
	status.VolumeMounts = slices.DeleteFunc(status.VolumeMounts, func(mount v1.VolumeMountStatus) bool { return mount.Name == hostsVolume })
	if waiting := status.State.Waiting; waiting != nil && isBarrierMessage(waiting.Message) {
		waiting.Reason, waiting.Message = "ContainerCreating", "waiting for the remote node to mount "+hostsPath
	}
}
