package vm

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
)

const (
	evidenceDir = "/var/lib/evidence"
	// held is how much memory the pod web keeps in use.
	held = 20 << 20

	showLimits    = "cd /sys/fs/cgroup; echo $(cat cpu.max memory.max memory.swap.max memory.oom.group)"
	resizedLimits = "80000 100000 50331648 0 1\n"
)

// lastingPods run from their step until the reset. The second has a pause process.
func lastingPods() []string { return []string{"web", "shared"} }

func (s *story) pods(t *testing.T) {
	web := limited(newPod("container", "web", fmt.Sprintf(`
		trap 'echo TERM >>/evidence/shutdown; exit 0' TERM
		head -c %d /dev/zero >/dev/shm/held
		echo served >/tmp/index.html; httpd -h /tmp
		echo started; idle`, held)), "500m", "64Mi")
	// The hook outlasts the unit's TimeoutStopSec, and needs a volume.
	web.Spec.TerminationGracePeriodSeconds = new(int64(55))
	harness.MainOf(web).Lifecycle = &v1.Lifecycle{
		PreStop: harness.Hook("sleep 33; test -s /var/run/secrets/kubernetes.io/serviceaccount/token && echo preStop >>/evidence/shutdown"),
	}
	harness.Mount(web, "evidence", hostDir(evidenceDir))
	shared := newPod("container", "shared", "trap 'exit 0' TERM; idle")
	shared.Spec.ShareProcessNamespace = new(true)
	s.create(t, web)
	s.create(t, shared)
	web = s.awaitPod(t, "web", "be Ready", harness.Ready)
	s.awaitPod(t, "shared", "be Ready", harness.Ready)

	s.awaitLogs(t, "web", "started\n")
	expect.Equal(t, "the container's limits", s.exec(t, "web", showLimits), "50000 100000 67108864 0 1\n")
	expect.Equal(t, "the pod's memory.max", s.podMemoryMax(t, web), "67108864")
	expect.Equal(t, "a page from the other pod", s.exec(t, "shared", "wget -qO- http://"+web.Status.PodIP), "served\n")
	const inherited = "cd /proc/$(pidof sleep); echo $(cat oom_score_adj) $(awk '/open files/ {print $4}' limits)"
	expect.Equal(t, "a guaranteed pod's OOM score and file limit", s.exec(t, "web", inherited), "-997 1048576\n")
	expect.Equal(t, "a best-effort pod's", s.exec(t, "shared", inherited), "1000 1048576\n")
}

func (s *story) podMemoryMax(t *testing.T, pod *v1.Pod) string {
	t.Helper()
	return s.vm.run(t, fmt.Sprintf("cat /sys/fs/cgroup/vkubelet-%s/pod%s/memory.max", nodeName, pod.UID))
}

func (s *story) outOfMemory(t *testing.T) {
	// On cgroup v2 the whole container dies, though only a child is greedy.
	pod := limited(newPod("container", "greedy", "dd if=/dev/zero of=/dev/null bs=200M count=1; idle"), "300m", "32Mi")
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	s.create(t, pod)
	pod = s.awaitPod(t, "greedy", "end", harness.Finished)
	expect.Equal(t, "ending", harness.Ending(harness.StatusOf(pod, "main").State), "OOMKilled 137")
	s.kubectl(t, "delete", "pod", "greedy")
	s.vm.await(t, fmt.Sprintf("find /sys/fs/cgroup -name 'pod%s'", pod.UID), "")
}

func (s *story) resize(t *testing.T) {
	before := s.running(t)
	for _, step := range []struct{ cpu, memory, limits, podMemory string }{
		{"300m", "128Mi", "30000 100000 134217728 0 1\n", "134217728"},
		{"800m", "48Mi", resizedLimits, "50331648"},
	} {
		pod := s.resizeTo(t, "web", step.cpu, step.memory)
		expect.Equal(t, "the container's limits", s.exec(t, "web", showLimits), step.limits)
		expect.Equal(t, "the pod's memory.max", s.podMemoryMax(t, pod), step.podMemory)
	}
	s.expectUndisturbed(t, before)
}

func (s *story) resizeTo(t *testing.T, name, cpu, memory string) *v1.Pod {
	t.Helper()
	s.kubectl(t, "patch", "pod", name, "--subresource=resize", "--patch",
		fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "resources": {"requests": %[1]s, "limits": %[1]s}}]}}`,
			fmt.Sprintf(`{"cpu": %q, "memory": %q}`, cpu, memory)))
	return s.awaitPod(t, name, "be resized", func(pod *v1.Pod) bool {
		actual := harness.StatusOf(pod, "main").Resources
		return actual != nil && actual.Limits.Cpu().String() == cpu && actual.Limits.Memory().String() == memory
	})
}

func (s *story) stats(t *testing.T) {
	expect.Eventually(t, "figures that tell the pods apart", func(context.Context) error {
		memory := map[string]uint64{}
		for _, pod := range s.summary(t).Pods {
			if i := slices.IndexFunc(pod.Containers, measured); i >= 0 {
				memory[pod.PodRef.Name] = *pod.Containers[i].Memory.WorkingSetBytes
			}
		}
		if memory["web"] < held || memory["shared"] == 0 || memory["shared"] >= held {
			return fmt.Errorf("the working sets are %v", memory)
		}
		return nil
	})
}

func measured(c statsapi.ContainerStats) bool {
	return c.Memory != nil && c.CPU != nil && *c.CPU.UsageCoreNanoSeconds > 0
}

// running describes the lasting pods' present runs, as the API server and the kernel see them.
func (s *story) running(t *testing.T) []string {
	t.Helper()
	var runs []string
	for _, name := range lastingPods() {
		// The 22nd field is the start time.
		first := s.exec(t, name, "cut -d' ' -f22 /proc/1/stat")
		status := harness.StatusOf(s.awaitPod(t, name, "be Ready", harness.Ready), "main")
		runs = append(runs, fmt.Sprint(name, " ", status.ContainerID, " ", status.RestartCount, " ", first))
	}
	return runs
}

// expectUndisturbed also checks that new output still reaches the log.
func (s *story) expectUndisturbed(t *testing.T, before []string) {
	t.Helper()
	s.vm.await(t, "pgrep -c "+servingKeeper, "1")
	expect.Equal(t, "the pods' runs", s.running(t), before)
	word := rand.Text()
	s.exec(t, "web", "echo "+word+" >/proc/1/fd/1")
	s.awaitLogs(t, "web", word)
}
