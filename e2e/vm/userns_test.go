package vm

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

func userNamespacePod(script string) *v1.Pod {
	pod := limited(newPod("container", "userns", script), "500m", "64Mi")
	pod.Spec.HostUsers = new(false)
	return pod
}

func (s *story) offersUserNamespaces(t *testing.T) bool {
	t.Helper()
	return *s.awaitReadyNode(t).Status.RuntimeHandlers[0].Features.UserNamespaces
}

// noUserNamespace counts on a kernel that cannot map the IDs of a tmpfs.
func (s *story) noUserNamespace(t *testing.T) {
	expect.Equal(t, "the Node's feature", s.offersUserNamespaces(t), false)
	s.create(t, userNamespacePod("true"))
	why := s.awaitPod(t, "userns", "be refused", harness.Finished).Status.Message
	t.Log(why)
	expect.Contains(t, "the refusal", why, "spec.hostUsers", "Linux 6.3")
	s.kubectl(t, "delete", "pod", "userns")
}

func (s *story) newerKernel(t *testing.T) {
	// This shutdown need not wait for web's hook.
	s.kubectl(t, "delete", "pod", "web", "site", "vault", "recent", "--ignore-not-found", "--grace-period=1")
	s.vm.run(t, ": >"+driverLog+"; kexec --load /boot/newer/vmlinuz --initrd=/boot/newer/initrd.img --reuse-cmdline")
	s.vm.restart(t, "kexec")
	s.kubectl(t, "wait", "node/"+nodeName, "--timeout=4m", "--for=jsonpath={.status.nodeInfo.kernelVersion}="+s.vm.run(t, "uname -r"))
	s.vm.await(t, "vkubelet exec claim -- cat /page/index.html", volumePage)
	s.expectDriverCalls(t, unmounting+" "+mounting)
}

// userNamespace leaves its pod running until the reset.
func (s *story) userNamespace(t *testing.T) {
	expect.Equal(t, "the Node's feature", s.offersUserNamespaces(t), true)
	s.kubectl(t, "create", "secret", "generic", "userns", "--from-literal=key=sesame")
	pod := userNamespacePod("trap 'exit 0' TERM; " + reportProfile + " >/dev/stdout; idle")
	pod.Spec.ShareProcessNamespace = new(true)
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7))}
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{Capabilities: &v1.Capabilities{Add: []v1.Capability{"SYS_ADMIN"}}}
	harness.Mount(pod, "claim", claim())
	harness.Mount(pod, "scratch", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
	harness.Mount(pod, "secret", harness.SecretVolume("userns"))
	s.createWithDevice(t, pod)
	pod = s.awaitPod(t, "userns", "be Ready", harness.Ready)
	s.awaitLogs(t, "userns", confined)
	s.expectDriverCalls(t, "NodePublishVolume")

	group := s.cgroupOf(t, pod)
	root := s.vm.run(t, "stat -c %u /proc/$(head -n1 /sys/fs/cgroup"+group+"/cgroup.procs)")
	if number(t, root) < 65536 {
		t.Errorf("the pod's root is the host's user %s", root)
	}
	s.vm.run(t, "systemctl restart "+agentUnit)
	s.resizeTo(t, "userns", "800m", "48Mi")
	for _, c := range []struct{ what, script, want string }{
		{"IDs", "echo $(cat /proc/self/uid_map /proc/self/gid_map)", fmt.Sprintf("0 %[1]s 65536 0 %[1]s 65536", root)},
		{"owners", "touch /claim/new; chown 5:6 /claim/new; echo $(stat -Lc %u:%g / /bin/sh /claim/index.html /claim/new /scratch /secret/key)", "0:0 0:0 0:0 5:6 0:7 0:7"},
		{"files", "cat /claim/index.html /secret/key >/dev/stdout", volumePage + "\nsesame"},
		{"limits", showLimits, resizedLimits},
		{"profile", reportProfile, confined},
		{"device", "true <>/dev/fuse && echo opened", "opened"},
	} {
		expect.Equal(t, "the pod's "+c.what, strings.TrimSpace(s.exec(t, "userns", c.script)), strings.TrimSpace(c.want))
	}
	expect.Equal(t, "the new file's owner on the host", s.vm.run(t, "stat -c %u:%g "+volumeDir+"/new"), "5:6")
	s.compareWithCgroup(t, group)
}

// olderKernel goes back, for the steps that follow.
func (s *story) olderKernel(t *testing.T) {
	s.vm.restart(t, "reboot")
	expect.Contains(t, "the kernel", "Linux "+s.vm.run(t, "uname -r"), "Linux 6.1.")
}
