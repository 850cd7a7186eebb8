package container

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/registry"
)

const showIDs = `echo $(cat /proc/self/uid_map /proc/self/gid_map); `

func idsFrom(first int) string { return fmt.Sprintf("0 %[1]d 65536 0 %[1]d 65536", first) }

// withUserNamespaces gives hostUsers: false to every pod that n.pod makes.
func (n node) withUserNamespaces() node {
	n.T.Helper()
	if kernel := version.MustParseGeneric(read(n.T, "/proc/sys/kernel/osrelease")); kernel.LessThan(version.MajorMinor(6, 3)) {
		n.T.Skip("user namespaces need Linux 6.3")
	}
	n.hostUsers = new(false)
	return n
}

// owner is that of a file on the host.
func owner(t *testing.T, path string) string {
	t.Helper()
	return strings.TrimSpace(harness.Succeed(t, exec.Command("stat", "--format=%u:%g", path)))
}

func (n node) sandbox(pod *v1.Pod, name string) string {
	return filepath.Join(n.StateDir(), "sandboxes", string(pod.UID), name)
}

// rootsOf is the folder through which the runtime reaches a running pod's mounts.
func rootsOf(t *testing.T, pod *v1.Pod) string {
	t.Helper()
	runs, _ := filepath.Glob("/run/vkubelet-userns/*/" + string(pod.UID) + "_*")
	if len(runs) == 0 {
		t.Fatalf("%s has no mounts under /run", pod.Name)
	}
	return filepath.Dir(runs[0])
}

// userNamespace has one of everything in a pod with hostUsers: false.
func userNamespace(t *testing.T, n node) {
	n = n.withUserNamespaces()
	image := push(t, build(t, registry.Config{Volumes: map[string]struct{}{"/seeded": {}}},
		registry.Files{"/seeded/": {UID: 5, Mode: 0o700}, "/owned/": {UID: 5, Mode: 0o700}}))
	n.SetSecret("userns", map[string]string{"key": "old\n"})
	host := t.TempDir()
	expect.NoError(t, os.Chown(host, 5, 6))

	pod := n.podOf(image, `set -e; touch /owned/new /seeded/new /host/new /disk/new /memory/new /part/new /dev/shm/new
		echo reopened >/dev/stdout; echo bye >/dev/termination-log; until grep -q new /secret/key; do sleep 0.1; done`)
	pod.Spec.ShareProcessNamespace = new(true)
	pod.Spec.SecurityContext = &v1.PodSecurityContext{FSGroup: new(int64(7)), Sysctls: []v1.Sysctl{{Name: "kernel.msgmax", Value: "4242"}}}
	harness.MainOf(pod).SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(5)), RunAsGroup: new(int64(6))}
	harness.Mount(pod, "host", hostPath(host))
	harness.Mount(pod, "secret", harness.SecretVolume("userns"))
	harness.Mount(pod, "disk", emptyDir())
	harness.Mount(pod, "memory", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumMemory}})
	harness.Mount(pod, "part", emptyDir())
	lastMount(pod).SubPath = "sub"
	admin := n.container("admin", `set -e; ip address add 192.0.2.1/32 dev eth0; touch /new; echo >>/etc/hosts
		cat /proc/sys/kernel/msgmax; stat -c %u /sys/class/net/eth0/mtu /proc/1; `+access("/proc/sys")+showIDs+idle)
	admin.SecurityContext = &v1.SecurityContext{
		Capabilities: &v1.Capabilities{Add: []v1.Capability{"NET_ADMIN"}}, ProcMount: new(v1.UnmaskedProcMount),
	}
	pod.Spec.Containers = append(pod.Spec.Containers, admin)
	neighbour := n.Create(n.pod(showIDs + idle))
	pod = n.Run(pod)
	n.AwaitLogs(pod, "reopened")

	ids := n.exec(pod, showIDs)
	first, err := strconv.Atoi(strings.Fields(ids)[1])
	expect.NoError(t, err)
	expect.Equal(t, "the pod's IDs", ids, idsFrom(max(first, 65536)))
	n.Await(neighbour, "be Ready", harness.Ready)
	if n.AwaitLogs(neighbour, "\n") == ids+"\n" {
		t.Errorf("two pods have the IDs %s", ids)
	}
	expect.Equal(t, "owners inside",
		strings.Fields(n.exec(pod, "stat -Lc %u:%g / /bin/sh /owned /seeded /host /disk /secret/key /etc/hosts /etc/resolv.conf /dev/shm >/dev/stdout")),
		[]string{"0:0", "0:0", "5:0", "5:0", "5:6", "0:7", "0:7", "0:0", "0:0", "0:0"})
	seeded, err := filepath.Glob(n.sandbox(pod, "copies/*/image-0/new"))
	expect.NoError(t, err)
	expect.Equal(t, "owners on the host",
		[]string{owner(t, host+"/new"), owner(t, seeded[0]), owner(t, n.sandbox(pod, "volumes/disk/new")), owner(t, n.sandbox(pod, "volumes/memory/new")), owner(t, n.sandbox(pod, "volumes/part/sub/new"))},
		[]string{"5:6", "5:6", "5:7", "5:7", "5:7"})
	harness.Follow(t, n.Command("logs", "--follow", pod.Name, "admin")).Await(t, "4242\n0\n65535\nnone\n"+ids+"\n")
	roots := rootsOf(t, pod)
	expect.Equal(t, "the way to the roots", owner(t, roots), fmt.Sprint("0:", first))

	expect.Contains(t, "the metrics", n.Fetch("/metrics"), "\nkubelet_started_user_namespaced_pods_total ")

	n.SetSecret("userns", map[string]string{"key": "new\n"})
	ended := n.Await(pod, "see the change", func(pod *v1.Pod) bool { return harness.StatusOf(pod, "main").State.Terminated != nil })
	expect.Equal(t, "the termination message", harness.StatusOf(ended, "main").State.Terminated.Message, "bye\n")
	n.remove(pod, neighbour)
	expect.Equal(t, "the roots are left", exists(roots), false)
}

// TestPodsInUserNamespaces repeats the tests of TestPods that need nothing of the host's.
func TestPodsInUserNamespaces(t *testing.T) {
	long(t)
	t.Parallel()
	tests := podTests()
	for _, name := range []string{"HostNamespaces", "DNS", "Privileged", "Propagation", "Refusals", "UserNamespace"} {
		delete(tests, name)
	}
	tests["Privileged"], tests["Propagation"], tests["Impossible"] = privilegedInUserNamespace, propagationIntoUserNamespace, impossibleInUserNamespace
	tests["ReadOnly"] = readOnlyInUserNamespace
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			n := newNode(t).withUserNamespaces()
			n.startForPodTests(runtime)
			for name, test := range tests {
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					test(t, n.in(t))
				})
			}
		})
	}
}

func privilegedInUserNamespace(_ *testing.T, n node) {
	pod := n.pod(`mount -t tmpfs tmpfs /tmp && hostname other && hostname; stat -c %u /dev/kmsg; mknod /tmp/null c 1 3 2>/dev/null || echo denied`)
	harness.MainOf(pod).SecurityContext.Privileged = new(true)
	n.prints(pod, "other", "65534", "denied")
}

// Pods are given SYS_ADMIN because a user namespace confines it, so it must not make a volume writable.
func readOnlyInUserNamespace(t *testing.T, n node) {
	onHost := t.TempDir()
	harness.Succeed(t, exec.Command("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", onHost))
	t.Cleanup(func() { harness.Succeed(t, exec.Command("umount", onHost)) })
	pod := n.pod(`for dir in /plain /asked /image /host; do mount -o remount,bind,rw $dir 2>/dev/null; touch $dir/new 2>/dev/null && echo rw || echo ro; done`)
	harness.MainOf(pod).SecurityContext.Capabilities = &v1.Capabilities{Add: []v1.Capability{"SYS_ADMIN"}}
	harness.Mount(pod, "plain", hostPath(t.TempDir()))
	harness.Mount(pod, "asked", hostPath(t.TempDir()))
	lastMount(pod).ReadOnly = true
	harness.Mount(pod, "image", fromImage(images.busybox, ""))
	harness.Mount(pod, "host", hostPath(onHost))
	n.prints(pod, "rw", "ro", "ro", "ro")
}

// A node's agents mount / or /var/lib, with all other pods' mounts below.
func TestAHostPathAboveOtherPodsDoesNotHoldThem(t *testing.T) {
	long(t)
	t.Parallel()
	n := newNode(t).withUserNamespaces()
	n.Start()
	neighbour := n.Run(n.pod(idle))
	above := func() *v1.Pod {
		pod := n.pod(idle)
		harness.Mount(pod, "host", hostPath(n.StateDir()))
		lastMount(pod).ReadOnly = true
		return pod
	}
	recursive, both, failing := above(), above(), above()
	lastMount(both).RecursiveReadOnly = new(v1.RecursiveReadOnlyEnabled)
	recursive.Spec.HostUsers, lastMount(recursive).RecursiveReadOnly = nil, new(v1.RecursiveReadOnlyEnabled)
	harness.Mount(failing, "kernel", hostPath("/sys"))
	n.waits(n.Create(failing), "CreateContainerConfigError")
	running := []*v1.Pod{n.Run(above()), n.Run(recursive), n.Run(both)}
	n.remove(neighbour)
	expect.Equal(t, "the neighbour's folder is left", exists(n.sandbox(neighbour, "")), false)
	for _, pod := range running {
		expect.Equal(t, "what the pod sees", n.exec(pod, "ls -d /host/sandboxes"), "/host/sandboxes")
	}
	expect.Contains(t, "doctor's output", harness.Execute(t, n.Subcommand("doctor")).Stdout, "pods with hostUsers: false get IDs from")
}

func propagationIntoUserNamespace(t *testing.T, n node) {
	dir := t.TempDir()
	pod := n.pod(idle)
	harness.Mount(pod, "private", hostPath(dir))
	harness.Mount(pod, "follower", hostPath(dir))
	lastMount(pod).MountPropagation = new(v1.MountPropagationHostToContainer)
	pod = n.Run(pod)
	expect.NoError(t, os.Mkdir(dir+"/sub", 0o755))
	harness.Succeed(t, exec.Command("mount", "-t", "tmpfs", "tmpfs", dir+"/sub"))
	t.Cleanup(func() { harness.Succeed(t, exec.Command("umount", dir+"/sub")) })
	expect.NoError(t, os.WriteFile(dir+"/sub/file", nil, 0o644))
	expect.Equal(t, "what the pod sees", n.exec(pod, "find /private /follower -type f"), "/follower/sub/file")
	n.remove(pod)
	expect.Equal(t, "the host's mount is left", exists(dir+"/sub/file"), true)
}

func impossibleInUserNamespace(t *testing.T, n node) {
	for want, change := range map[string]func(*v1.Pod){
		"not the user 65536":  func(p *v1.Pod) { p.Spec.SecurityContext.RunAsUser = new(int64(65536)) },
		"not the group 70000": func(p *v1.Pod) { p.Spec.SecurityContext.FSGroup = new(int64(70000)) },
		"/kernel cannot be mounted with the pod's IDs: its file system does not support ID-mapped mounts": func(p *v1.Pod) {
			harness.Mount(p, "kernel", hostPath("/sys"))
		},
	} {
		pod := n.pod("true")
		change(pod)
		expect.Contains(t, "message", n.waits(n.Create(pod), "CreateContainerConfigError"), "hostUsers", want)
	}
	pod := n.pod("true")
	harness.MainOf(pod).SecurityContext.Privileged = new(true)
	lastMount(pod).MountPropagation = new(v1.MountPropagationBidirectional)
	expect.Contains(t, "message", n.Await(n.Create(pod), "be refused", harness.Finished).Status.Message, "mountPropagation", "hostUsers")
}

func TestIDRangesOutlastKillsDamageAndPowerCuts(t *testing.T) {
	long(t)
	t.Parallel()
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "VKUBELET_OCI_RUNTIME="+runtime, "VKUBELET_USER_NAMESPACE_ID_RANGE=131072-262143").withUserNamespaces()
			n.Start()
			expect.Equal(t, "the Node's feature", *n.Object().Status.RuntimeHandlers[0].Features.UserNamespaces, true)
			server := func() *v1.Pod {
				pod := n.pod("echo run >>/kept/runs; chmod 600 /kept/runs; " + serve)
				pod.Spec.RestartPolicy = v1.RestartPolicyAlways
				harness.Mount(pod, "kept", emptyDir())
				return pod
			}
			one, two := n.Run(server()), n.Run(server())
			ids := []string{n.exec(one, showIDs), n.exec(two, showIDs)}
			expect.Equal(t, "the ranges", slices.Sorted(slices.Values(ids)), []string{idsFrom(131072), idsFrom(196608)})

			n.CutPower()
			n.Start()
			for i, pod := range []*v1.Pod{one, two} {
				back := n.Await(pod, "come back", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
				awaitAnswer(t, back.Status.PodIP, back)
				expect.Equal(t, "after the power cut", n.exec(back, showIDs+"cat /kept/runs"), ids[i]+"\nrun\nrun")
			}

			n.Kill()
			expect.NoError(t, os.Remove(n.sandbox(one, "userns")))
			expect.NoError(t, os.WriteFile(n.sandbox(one, "userns"), []byte("garbage"), 0o600))
			n.Start()
			late := n.Create(server())
			expect.Contains(t, "event", n.AwaitEvent(late, "FailedCreatePodSandBox").Message, "could not find an empty slot", "131072-262143")
			restarts := harness.StatusOf(n.Get(one), "main").RestartCount
			harness.Execute(t, n.Command("exec", one.Name, "--", "kill", "1")) // It may end with its container.
			n.Await(one, "restart", func(pod *v1.Pod) bool {
				return harness.StatusOf(pod, "main").RestartCount > restarts && harness.Ready(pod)
			})
			expect.Equal(t, "with a damaged record", n.exec(one, showIDs), ids[0])

			n.remove(two)
			expect.Equal(t, "the range that was freed", n.exec(n.Await(late, "be Ready", harness.Ready), showIDs), ids[1])
		})
	}
}

func TestNoUserNamespaceLeaksWhenKilledDuringStartsAndStops(t *testing.T) {
	long(t)
	for _, runtime := range []string{"crun", "runc"} {
		t.Run(runtime, func(t *testing.T) {
			// The pool has one range, so a pod starts only if the last one gave it back.
			n := newBridgeNode(t, "VKUBELET_OCI_RUNTIME="+runtime, "VKUBELET_USER_NAMESPACE_ID_RANGE=65536-131071")
			killDuringStartsAndStops(t, n.withUserNamespaces())
		})
	}
}
