package cluster

import (
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
	"github.com/vkubelet/vkubelet/provider/podspec"
)

func TestHostsGoesToTheContainersThatHaveAFullNameAndNoFile(t *testing.T) {
	for spec, want := range map[string]int{
		"subdomain: db, initContainers: [{}], containers: [{}, {volumeMounts: [{mountPath: /etc/hosts}]}]": 2,
		"containers: [{}]": 0,
		"subdomain: db, hostNetwork: true, containers: [{}]":   0,
		"subdomain: db, hostnameOverride: a, containers: [{}]": 0,
	} {
		var mounts int
		for _, container := range podspec.Containers(translated(t, homePod(t, "{"+spec+"}"))) {
			for _, mount := range container.VolumeMounts {
				if mount.Name == hostsVolume && mount.MountPath == hostsPath {
					mounts++
				}
			}
		}
		equal(t, want, mounts)
	}
}

func TestAPodThatAwaitsItsAddressGetsOnlyTheBarrier(t *testing.T) {
	remote, err := remotePod(t.Context(), testOwner(), homePod(t, "{containers: [{}]}"), echoInputs{}, nil, exports.Access{AwaitsAddress: true})
	equal(t, nil, err)
	equal(t, []v1.VolumeMount{{Name: hostsVolume, MountPath: barrierPath, SubPath: "barrier/passed"}}, remote.Spec.Containers[0].VolumeMounts)
	remote.Annotations[hostsAddressesKey], remote.Status.PodIPs = "10.0.0.1", []v1.PodIP{{IP: "10.0.0.2"}}
	equal(t, false, hostsOutdated(remote))
}

func TestHostsHasEachAddressAndTheAliases(t *testing.T) {
	home := homePod(t, "{hostname: db-0, subdomain: db, hostAliases: [{ip: 192.0.2.1, hostnames: [a, b]}]}")
	_, own, _ := strings.Cut(string(hostsData(home, "home.test", []string{"10.0.0.1", "fd00::1"})[hostsKey]), "ip6-allrouters\n")
	equal(t, "10.0.0.1\tdb-0.db.team.svc.home.test\tdb-0\nfd00::1\tdb-0.db.team.svc.home.test\tdb-0\n\n# Entries added by HostAliases.\n192.0.2.1\ta\tb\n", own)
}

// The kubelet's atomic writer fails if a new file's path leads through an old file.
func TestHostsVolumeChangesInOneStep(t *testing.T) {
	home := homePod(t, "{subdomain: db, containers: [{}]}")
	remote := translated(t, home)
	files := func(addresses ...string) (paths []string) {
		data := hostsData(home, "home.test", addresses)
		for _, source := range remote.Spec.Volumes[0].Projected.Sources {
			for _, item := range source.Secret.Items {
				if _, found := data[item.Key]; found {
					paths = append(paths, item.Path)
				}
			}
		}
		return paths
	}
	before, after := files(), files("10.0.0.1")
	leadsThrough := func(files []string, path string) bool {
		return slices.ContainsFunc(files, func(file string) bool { return strings.HasPrefix(path, file+"/") })
	}
	for _, file := range after {
		equal(t, false, leadsThrough(before, file))
	}
	first := remote.Spec.Containers[0].VolumeMounts[0].SubPath
	equal(t, []bool{true, false}, []bool{leadsThrough(before, first), leadsThrough(after, first)})
}

func TestAPodEndedForItsNewAddressSaysSo(t *testing.T) {
	home := homePod(t, "{subdomain: db, containers: [{name: main}]}")
	remote := translated(t, home)
	remote.Annotations[hostsAddressesKey], remote.Status.PodIPs = "10.0.0.1", []v1.PodIP{{IP: "10.0.0.1"}}
	equal(t, false, hostsNeedSync(remote))
	remote.Status.PodIPs[0].IP = "10.0.0.2"
	equal(t, true, hostsNeedSync(remote))
	status := (&podLifecycle{state: podGone, home: home, remote: remote}).status(provider.Problem{})
	equal(t, "Failed/RemoteAddressChanged", describe(status))
	equal(t, true, status.Disrupted)
}
