package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

// holding is Perl that takes so many MiB.
func holding(mebibytes int) string { return fmt.Sprintf("vec($held, %d << 20, 8) = 1;", mebibytes) }

func perl(program string) string { return "exec perl -e '$| = 1; " + program + " sleep 3600'" }

func limitTo(c *v1.Container, name v1.ResourceName, quantity string) {
	if c.Resources.Limits == nil {
		c.Resources.Limits = v1.ResourceList{}
	}
	c.Resources.Limits[name] = resource.MustParse(quantity)
}

func podWithMemory(n *harness.Node, name, limit, script string) *v1.Pod {
	pod := n.Pod(name, script)
	limitTo(harness.MainOf(pod), v1.ResourceMemory, limit)
	return pod
}

func fillingSharedMemory(n *harness.Node) *v1.Pod {
	return podWithMemory(n, "files", "32Mi", perl(`open F, ">/dev/shm/$$"; print F "x" x 4096 for 1 .. 16384;`))
}

func expectOOMKilled(n *harness.Node, pod *v1.Pod) {
	n.T.Helper()
	ending := harness.Ending(harness.StatusOf(n.Await(pod, "end", harness.Finished), "main").State)
	expect.Contains(n.T, "the ending of "+pod.Name, ending, "OOMKilled")
}

// startThrough has a shell script start the agent, as "$@".
func startThrough(n *harness.Node, script string) {
	n.T.Helper()
	path := filepath.Join(n.Dir, "wrapper")
	// A child of this process could still hold open a file that it wrote, which then cannot be run.
	write := exec.Command("sh", "-c", `cat >"$0" && chmod 755 "$0"`, path)
	write.Stdin = strings.NewReader(fmt.Sprintf("#!/bin/sh -e\nset -- %q \"$@\"\n%s\n", n.Binary, script))
	harness.Succeed(n.T, write)
	n.Binary = path
}

// rootInAContainer is root as Docker leaves it: cgroups are read-only, and it cannot trace other users.
func rootInAContainer(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	needRoot(t)
	n := harness.NewNode(t, env...)
	withOwnMounts(n, `for dir in $(findmnt -rno TARGET -t cgroup,cgroup2); do mount -o remount,bind,ro "$dir"; done
		set -- setpriv --bounding-set -sys_ptrace,-sys_admin "$@"`)
	return n
}

// delegatedUser is an ordinary user who owns the cgroups that it runs in. The VM test has that for v2.
func delegatedUser(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	needRoot(t)
	own, err := os.ReadFile("/proc/self/cgroup")
	expect.NoError(t, err)
	var groups []string
	for _, line := range regexp.MustCompile(`(?m)^\d+:((?:(?:cpu|cpuacct|memory|pids),?)+):(.*)$`).FindAllStringSubmatch(string(own), -1) {
		group, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup", line[1], line[2]), "delegated")
		if err != nil {
			t.Skipf("cannot delegate a cgroup: %v", err)
		}
		t.Cleanup(func() {
			expect.Eventually(t, "the removal of "+group, func(context.Context) error { return os.Remove(group) })
		})
		groups = append(groups, group)
	}
	if len(groups) == 0 {
		t.Skip("the host has no cgroup v1")
	}
	n := harness.NewNode(t, env...)
	uid := dropRoot(n)
	for _, group := range groups {
		expect.NoError(t, errors.Join(os.Chown(group, uid, uid), os.Chown(group+"/cgroup.procs", uid, uid)))
	}
	startThrough(n, `for group in `+strings.Join(groups, " ")+`; do echo $$ >$group/cgroup.procs; done; exec "$@"`)
	return n
}

func hasCgroups(n *harness.Node) bool { return strings.Contains(n.AgentLog(), "pods get cgroups") }

func TestProcessLimitsHold(t *testing.T) {
	t.Parallel()
	for name, host := range map[string]struct {
		prepare func(*testing.T, ...string) *harness.Node
		cgroups bool
	}{
		"root":                {rootWithCgroups, true},
		"a delegated user":    {delegatedUser, true},
		"root in a container": {rootInAContainer, false},
		"an ordinary user":    {ordinaryUser, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := host.prepare(t, "VKUBELET_POD_MAX_PIDS=40")
			n.Start()
			expect.Equal(t, "the agent has cgroups", hasCgroups(n), host.cgroups)
			checkMemoryLimits(n)
			checkResizedMemory(n)
			if host.cgroups {
				checkKernelLimits(n)
			} else {
				checkWatchedLimits(n)
			}
		})
	}
}

func rootWithCgroups(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	needRoot(t)
	const writable = 2
	if syscall.Access("/sys/fs/cgroup/memory", writable) != nil && syscall.Access("/sys/fs/cgroup/cgroup.procs", writable) != nil {
		t.Skip("cgroups are read-only here")
	}
	return harness.NewNode(t, env...)
}

func ordinaryUser(t *testing.T, env ...string) *harness.Node {
	t.Helper()
	needRoot(t) // The caller's own user may have cgroups.
	n := harness.NewNode(t, env...)
	dropRoot(n)
	return n
}

func checkMemoryLimits(n *harness.Node) {
	// Eight processes share 40 MiB.
	server := n.Create(podWithMemory(n, "server", "96Mi", perl(holding(40)+`fork or sleep 3600 for 1 .. 7; print "forked\n";`)))
	n.AwaitLogs(n.Await(server, "be Ready", harness.Ready), "forked")

	hook := podWithMemory(n, "hook", "64Mi", harness.Idle)
	harness.MainOf(hook).Lifecycle = &v1.Lifecycle{PostStart: harness.Hook(perl(holding(128)))}
	shared := n.Pod("shared", perl(holding(70)))
	shared.Spec.Containers = append(shared.Spec.Containers, n.Container("smaller", perl(holding(40))))
	shared.Spec.Resources = &v1.ResourceRequirements{Limits: v1.ResourceList{v1.ResourceMemory: resource.MustParse("96Mi")}}
	shared = n.Create(shared)
	for _, pod := range []*v1.Pod{
		n.Create(podWithMemory(n, "alone", "64Mi", perl(holding(128)))),
		n.Create(podWithMemory(n, "children", "64Mi", perl(`for (1 .. 4) { next if fork; `+holding(30)+` sleep 3600 } wait; exit 1;`))),
		n.Create(hook),
	} {
		expectOOMKilled(n, pod)
	}
	// Nothing tells whose a file in /dev/shm is if pods share a user and are not confined.
	if n.User == nil {
		expectOOMKilled(n, n.Create(fillingSharedMemory(n)))
	}
	n.Await(shared, "lose its larger container", func(pod *v1.Pod) bool {
		return harness.Ending(harness.StatusOf(pod, "main").State) == "OOMKilled 137"
	})

	expect.Equal(n.T, "the forking server is Ready", harness.Ready(n.Get(server)), true)
	var summary statsapi.Summary
	expect.NoError(n.T, json.Unmarshal([]byte(n.Fetch("/stats/summary")), &summary))
	i := slices.IndexFunc(summary.Pods, func(p statsapi.PodStats) bool { return p.PodRef.Name == server.Name })
	if i < 0 {
		n.T.Fatal("the forking server has no figures")
	}
	expect.Equal(n.T, "its processes", *summary.Pods[i].ProcessStats.ProcessCount, 8)
	if used := *summary.Pods[i].Memory.WorkingSetBytes >> 20; used < 39 || used > 70 {
		n.T.Errorf("it is said to use %d MiB", used)
	}
	// With or without cgroups, the series has the labels by which dashboards select it.
	series := regexp.MustCompile(`container_memory_working_set_bytes\{container="main",id="[^"]+",image="none",.*,pod="` + server.Name + `"\} [3-7]\d{7}\n`)
	metrics := n.Fetch("/metrics/cadvisor")
	expect.Equal(n.T, "its series in /metrics/cadvisor", len(series.FindAllString(metrics, -1)), 1)
	expect.Equal(n.T, "figures of cgroups", strings.Contains(metrics, "container_spec_memory_limit_bytes"), hasCgroups(n))
}

func checkResizedMemory(n *harness.Node) {
	pod := podWithMemory(n, "resized", "32Mi", "await grow; "+perl(holding(64)+`print "grown\n";`))
	harness.MainOf(pod).Resources.Requests = v1.ResourceList{v1.ResourceMemory: resource.MustParse("16Mi")}
	pod = n.Run(pod)
	resize := func(limit string) {
		n.Patch(pod, fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "resources": {"limits": {"memory": %q}}}]}}`, limit), "resize")
	}
	resize("128Mi")
	n.Await(pod, "be resized", func(pod *v1.Pod) bool {
		return harness.StatusOf(pod, "main").Resources.Limits.Memory().String() == "128Mi"
	})
	n.Release("grow")
	n.AwaitLogs(pod, "grown")

	resize("32Mi")
	n.Await(pod, "be refused less than it uses", func(pod *v1.Pod) bool {
		return strings.Contains(harness.PodCondition(pod, v1.PodResizeInProgress).Message, "below current usage")
	})
	// By the time that this one is killed, a watcher has looked at the other too.
	expectOOMKilled(n, n.Create(podWithMemory(n, "later", "32Mi", perl(holding(64)))))
	expect.Equal(n.T, "the resized pod is Ready", harness.Ready(n.Get(pod)), true)
}

func checkKernelLimits(n *harness.Node) {
	forks, err := strconv.Atoi(n.Output(n.Pod("forks",
		`exec perl -e 'for ($n = 0; $n < 100 && defined($child = fork); $n++) { $child or sleep 3600 } print $n'`)))
	if err != nil || forks < 10 || forks >= 40 {
		n.T.Errorf("a pod that may have 40 processes forked %d: %v", forks, err)
	}

	busy := n.Pod("busy", "until [ -e $SCRATCH/rest ]; do :; done; "+harness.Idle)
	limitTo(harness.MainOf(busy), v1.ResourceCPU, "50m")
	busy = n.Run(busy)
	expect.Eventually(n.T, "the kernel to throttle the pod", func(context.Context) error {
		for _, dir := range n.Cgroups() {
			stat, _ := os.ReadFile(dir + "/cpu.stat") // Not every hierarchy has one.
			if strings.Contains(dir, string(busy.UID)) && regexp.MustCompile(`nr_throttled [1-9]`).Match(stat) {
				return nil
			}
		}
		return errors.New("it has not")
	})
	n.Release("rest")
	for _, event := range n.Events.Latest() {
		expect.Lacks(n.T, "an event", event.Object.Reason, "LimitNotEnforced")
	}

	unseen := n.Run(podWithMemory(n, "unseen", "32Mi", "note unseen $$; await unseen-grows; "+perl(holding(64))))
	pid := n.PID("unseen")
	n.Kill()
	n.Release("unseen-grows")
	n.AwaitDeath(pid)
	leftOver := filepath.Join(n.Cgroups()[0], "podforgotten")
	expect.NoError(n.T, os.Mkdir(leftOver, 0o755))
	n.Start()
	expectOOMKilled(n, unseen)
	expect.Lacks(n.T, "the cgroups after a start", fmt.Sprint(n.Cgroups()), leftOver)

	n.Crash()
	harness.Succeed(n.T, n.Subcommand("reset"))
	expect.Equal(n.T, "the cgroups after a reset", n.Cgroups(), nil)
}

func checkWatchedLimits(n *harness.Node) {
	pod := podWithMemory(n, "unseen", "32Mi", "note unseen $$; await unseen-grows; "+perl(holding(64)))
	limitTo(harness.MainOf(pod), v1.ResourceCPU, "50m")
	pod = n.Run(pod)
	expect.Contains(n.T, "the event", n.AwaitEvent(pod, "LimitNotEnforced").Message, "CPU limit of container main", "cannot write to the cgroup")

	// With no cgroup, only the record tells an agent that follows a crash how much CPU a pod has used.
	busy := n.Run(n.Pod("busy", "until [ -e $SCRATCH/rest ]; do :; done; "+harness.Idle))
	expect.Eventually(n.T, "the CPU time to be recorded", func(context.Context) error {
		n.Fetch("/stats/summary")
		record, err := os.ReadFile(filepath.Join(n.StateDir(), "pods", string(busy.UID)+".json"))
		if err == nil && !regexp.MustCompile(`"cpu":[1-9]`).Match(record) {
			return errors.New("it is not")
		}
		return err
	})
	n.Release("rest")

	// The agent dies between its decision and the container's end.
	keeper, err := n.Keeper()
	expect.NoError(n.T, err)
	pid := n.PID("unseen")
	expect.NoError(n.T, keeper.Suspend())
	defer func() { _ = keeper.Resume() }()
	n.Release("unseen-grows")
	expect.Eventually(n.T, "the decision", func(context.Context) error {
		if !regexp.MustCompile(`killing a container.*/unseen`).MatchString(n.AgentLog()) {
			return errors.New("it is not in the log")
		}
		return nil
	})
	n.Kill()
	expect.NoError(n.T, errors.Join(syscall.Kill(int(pid), syscall.SIGKILL), keeper.Resume()))
	n.AwaitDeath(pid)
	n.Start()
	expectOOMKilled(n, pod)
}

func TestProcessStorageLimitsEvict(t *testing.T) {
	t.Parallel()
	n := harness.StartNode(t)
	filling := func(name, path string) *v1.Pod {
		pod := n.Pod(name, "head -c 3000000 /dev/zero >"+path+"; "+harness.Idle)
		harness.Mount(pod, "data", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}})
		return pod
	}
	want := map[*v1.Pod]string{}
	volume, within := filling("volume", "data/file"), filling("within", "data/file")
	volume.Spec.Volumes[0].EmptyDir.SizeLimit = new(resource.MustParse("2Mi"))
	within.Spec.Volumes[0].EmptyDir.SizeLimit = new(resource.MustParse("4Mi"))
	limitTo(harness.MainOf(within), v1.ResourceEphemeralStorage, "4Mi")
	within = n.Run(within)
	want[n.Create(volume)] = `Usage of EmptyDir volume "data" exceeds the limit "2Mi". `
	paths := map[string]string{"emptydir": "data/file", "home": "file", "log": "&1"}
	if os.Geteuid() == 0 {
		paths["tmp"] = "$(mktemp)"
	}
	for name, path := range paths {
		pod := filling(name, path)
		limitTo(harness.MainOf(pod), v1.ResourceEphemeralStorage, "2Mi")
		want[n.Create(pod)] = "Pod ephemeral local storage usage exceeds the total limit of containers 2Mi. "
	}
	one := filling("one", "file")
	one.Spec.Containers = append(one.Spec.Containers, n.Container("other", harness.Idle))
	limitTo(harness.MainOf(one), v1.ResourceEphemeralStorage, "2Mi")
	limitTo(&one.Spec.Containers[1], v1.ResourceEphemeralStorage, "8Mi")
	want[n.Create(one)] = `Container main exceeded its local ephemeral storage limit "2Mi". `

	for pod, message := range want {
		status := n.Await(pod, "end", harness.Finished).Status
		expect.Equal(t, "the end of "+pod.Name, status.Reason+": "+status.Message, "Evicted: "+message)
	}
	const evictions = `kubelet_evictions\{eviction_signal=`
	n.AwaitSamples("/metrics", evictions+`"emptydirfs.limit"\} 1`, evictions+`"ephemeralcontainerfs.limit"\} 1`, fmt.Sprint(evictions+`"ephemeralpodfs.limit"\} `, len(paths)))
	expect.Equal(t, "the pod within its limits is Ready", harness.Ready(n.Get(within)), true)
}
