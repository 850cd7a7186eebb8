package vm

import (
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	kubeletDir = "/var/lib/kubelet"
	// volumeDir is where the driver keeps the volume's files.
	volumeDir  = "/var/lib/csi-data/disk"
	volumePage = "from a CSI volume"
	driverLog  = evidenceDir + "/driver"

	mounting   = "NodeStageVolume NodePublishVolume"
	unmounting = "NodeUnpublishVolume NodeUnstageVolume"

	showCSIMounts = "echo $(findmnt --raw --noheadings --output TARGET | grep ^" + kubeletDir + "/ | xargs -rn1 basename)"
)

// pluginPod runs a program that came with the packages.
func pluginPod(name, command string) *v1.Pod {
	pod := edgePod(name, "exec /programs/"+command)
	pod.Spec.PriorityClassName = "system-node-critical"
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{Privileged: new(true)}
	harness.Mount(pod, "programs", hostDir("/root/programs"))
	harness.Mount(pod, "kubelet", hostDir(kubeletDir))
	shared := &harness.MainOf(pod).VolumeMounts[1]
	shared.MountPath, shared.MountPropagation = kubeletDir, new(v1.MountPropagationBidirectional)
	return pod
}

func hostDir(path string) v1.VolumeSource {
	return v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: path, Type: new(v1.HostPathDirectoryOrCreate)}}
}

func claim() v1.VolumeSource {
	return v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "disk"}}
}

// csiVolume leaves the pods driver and claim, which run until the reset.
func (s *story) csiVolume(t *testing.T) {
	s.kubectl(t, "apply", "--filename=testdata/volume.yaml")
	driver := pluginPod("driver", "csi-driver -kubelet-dir "+kubeletDir+" -data-dir /data 2>>/evidence/driver")
	harness.Mount(driver, "data", hostDir("/var/lib/csi-data"))
	harness.Mount(driver, "evidence", hostDir(evidenceDir))
	user := edgePod("claim", "")
	harness.Mount(user, "page", claim())
	s.create(t, driver)
	s.create(t, user)
	s.awaitPod(t, "claim", "be Ready", harness.Ready)
	s.expectDriverCalls(t, mounting)
	s.exec(t, "claim", "echo "+volumePage+" >/page/index.html; sync")
	s.expectVolume(t, "globalmount mount")

	s.vm.run(t, "systemctl restart "+agentUnit)
	s.awaitPage(t, "/metrics", `kubelet_volume_stats_capacity_bytes{namespace="default",persistentvolumeclaim="disk"}`)
	capacity := s.scrape(t, "/metrics").value(t, "kubelet_volume_stats_capacity_bytes")
	expect.Equal(t, "the volume's capacity", capacity, number(t, s.vm.run(t, "echo $(($(stat -fc '%b * %S' "+volumeDir+")))")))
	expect.Equal(t, "the page after the agent's restart", s.exec(t, "claim", "cat /page/index.html"), volumePage+"\n")
	s.expectDriverCalls(t, "")
}

// expectDriverCalls judges those since it last did. A call that failed appears as its whole line.
func (s *story) expectDriverCalls(t *testing.T, want string) {
	t.Helper()
	calls := s.vm.run(t, `echo $(sed -nE '/ call /{s/.*method=(\w+) .*error=<nil>$/\1/; p}' `+driverLog+"); : >"+driverLog)
	expect.Equal(t, "the driver's calls", calls, want)
}

// expectVolume also checks that the data is whole.
func (s *story) expectVolume(t *testing.T, mounts string) {
	t.Helper()
	expect.Equal(t, "the driver's mounts on the host", s.vm.run(t, showCSIMounts), mounts)
	expect.Equal(t, "the volume's page", s.vm.run(t, "cat "+volumeDir+"/index.html"), volumePage)
}
