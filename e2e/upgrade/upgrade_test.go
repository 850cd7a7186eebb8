package upgrade

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const oldHostPort, newHostPort = 20001, 20002

// The nodes take turns, as each looks at the whole machine for leaks.
func TestUpgrade(t *testing.T) {
	runtimes := []string{hostProcesses}
	if ownMachine() {
		runtimes = append(runtimes, "crun", "runc")
	}
	for _, commit := range tools.Releases() {
		for _, runtime := range runtimes {
			t.Run(fmt.Sprintf("%.7s/%s", commit, runtime), func(t *testing.T) { upgrade(newNode(t, runtime), commit) })
		}
	}
}

func upgrade(n node, commit string) {
	t := n.T
	n.install(setup.binaries[commit])
	n.setInputs("old")
	n.Start()
	// The first pods bring what all share, such as the bridge and each QoS class's cgroup.
	n.remove(n.Run(n.server("first", oldHostPort)), n.Await(n.Create(n.pod("second", v1.RestartPolicyNever, "true")), "finish", harness.Finished))
	empty := n.awaitNoTraces(func(string) bool { return false })

	server, sharer := n.Create(n.server("server", oldHostPort)), n.Create(n.sharer())
	early := n.Create(n.pod("early", v1.RestartPolicyNever, "await away; exit 41"))
	late := n.Create(n.pod("late", v1.RestartPolicyNever, "await back; exit 42"))
	crasher := n.pod("crasher", v1.RestartPolicyAlways, "echo crashing; exit 3")
	// The process provider now refuses a new pod that has only args.
	harness.MainOf(crasher).Command, harness.MainOf(crasher).Args = nil, harness.MainOf(crasher).Command
	crasher = n.Create(crasher)
	finished := n.Await(n.Create(n.pod("finished", v1.RestartPolicyNever, "echo done")), "finish", harness.Finished)
	server, sharer = n.Await(server, "be Ready", harness.Ready), n.Await(sharer, "be Ready", harness.Ready)
	early, late = n.Await(early, "be Ready", harness.Ready), n.Await(late, "be Ready", harness.Ready)
	n.Await(crasher, "restart", harness.Restarted)
	const showPlaces = `echo "$CONTAINER_SANDBOX_MOUNT_POINT"; for volume in secret kept; do (cd -P $volume; pwd); done`
	places := n.exec(server, showPlaces)
	keeper, laden := n.keeperPID(), n.traces()
	expect.Contains(t, "the released agent's log", n.AgentLog(), commit)

	n.Stop()
	n.install(n.today)
	crashes := harness.StatusOf(n.Get(crasher), "main").RestartCount
	n.Release("away")
	n.Notes("spoke", 1)
	n.Start()
	n.Release("back")

	n.checkEnd(early, "Error 41")
	n.checkEnd(late, "Error 42")
	n.checkEnd(finished, "Completed 0")
	expect.Equal(t, "a finished pod's logs", n.Logs(finished), "done\n")
	crasher = n.Await(crasher, "go on crashing", func(pod *v1.Pod) bool { return harness.StatusOf(pod, "main").RestartCount > crashes+1 })
	expect.Equal(t, "the last crash", harness.Ending(harness.StatusOf(crasher, "main").LastTerminationState), "Error 3")
	n.remove(crasher)

	fresh := n.Run(n.server("fresh", newHostPort))
	if n.containers && slices.Contains([]string{server.Status.PodIP, sharer.Status.PodIP}, fresh.Status.PodIP) {
		t.Errorf("a new pod got the address %s of an adopted one", fresh.Status.PodIP)
	}
	n.checkServes(fresh, newHostPort, "old")
	n.checkServes(server, oldHostPort, "old")
	expect.Equal(t, "logs", n.AwaitLogs(server, "after"), "before\nmeanwhile\nafter\n")
	expect.Equal(t, "the init container's logs", n.Kubectl("logs", server.Name, "init"), "initialised\n")
	n.setInputs("new")
	n.checkServes(server, oldHostPort, "new")
	n.checkStats(server)
	n.checkResize(server)
	n.checkUndisturbed(server)
	n.checkUndisturbed(sharer)

	n.exec(server, "touch kept/unready")
	n.Await(server, "fail its readiness probe", harness.NotReady)
	n.exec(server, "rm kept/unready; touch kept/doomed")
	n.Release("doom")
	n.checkRestart(server, "Error 7")
	expect.Equal(t, "the adopted run's logs", n.Kubectl("logs", "--previous", server.Name, "main"), "before\nmeanwhile\nafter\n")
	expect.Equal(t, "the adopted pod's folders", n.exec(server, showPlaces), places)
	n.setInputs("newer")
	n.checkServes(server, oldHostPort, "newer")
	n.Release("again")
	n.checkRestart(sharer, "Error 5")
	n.exec(sharer, fmt.Sprint("kill -0 ", n.PID("other-pid")))

	expect.Equal(t, "the keeper's PID", n.keeperPID(), keeper)
	n.remove(server, sharer, early, late, finished, fresh)
	n.awaitNoTraces(func(trace string) bool {
		// Today's agent may keep more for the node itself than the release did.
		kind, _, _ := strings.Cut(trace, " ")
		ofTheNode := slices.Contains([]string{"rule", "nftables", "cgroup"}, kind) || trace == "mount /run/netns"
		return !slices.Contains(empty, trace) && (slices.Contains(laden, trace) || !ofTheNode)
	})
	for _, pattern := range []string{"p/*", "memory"} {
		left, err := filepath.Glob(filepath.Join(n.StateDir(), pattern))
		expect.NoError(t, err)
		expect.Equal(t, "what the pods have left", left, nil)
	}
}

func (n node) setInputs(value string) {
	n.T.Helper()
	n.SetConfigMap(inputs, map[string]string{"key": value})
	n.SetSecret(inputs, map[string]string{"key": value})
}

// checkEnd expects a pod's only run to end, under the ID that it had.
func (n node) checkEnd(pod *v1.Pod, ending string) {
	n.T.Helper()
	status := harness.StatusOf(n.Await(pod, "end", harness.Finished), "main")
	expect.Equal(n.T, "the ending of "+pod.Name, harness.Ending(status.State), ending)
	expect.Equal(n.T, "the container of "+pod.Name, status.ContainerID, harness.StatusOf(pod, "main").ContainerID)
	expect.Equal(n.T, "the starts of "+pod.Name, len(n.Notes(pod.Name+"-main", 1)), 1)
}

// checkServes tries a server pod's volumes, its token and each way to its port.
func (n node) checkServes(pod *v1.Pod, hostPort int, value string) {
	n.T.Helper()
	n.awaitOutput(pod, "echo $(cat config/key) $(cat secret/key) $(cat projected/key)", strings.Join([]string{value, value, value}, " "))
	expect.Equal(n.T, "the emptyDir and its subPath", n.exec(pod, "cat kept/file kept/part/file part/file"), "prepared\nprepared\nprepared")
	token := n.exec(pod, "[ -s single ] && cat projected/token")
	review, err := n.Admin.AuthenticationV1().TokenReviews().Create(n.T.Context(),
		&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}, metav1.CreateOptions{})
	expect.NoError(n.T, err)
	expect.Equal(n.T, "the token is good", review.Status.Authenticated, true)

	forward := n.Command("port-forward", pod.Name, fmt.Sprint(":", n.port))
	n.answers(harness.Forwarded(n.T, forward))
	expect.NoError(n.T, forward.Process.Kill())
	_ = forward.Wait() // It was killed.
	if n.containers {
		n.answers(pod.Status.PodIP)
		n.answers(fmt.Sprint(machine.IP, ":", hostPort))
	}
}

func (n node) checkStats(pod *v1.Pod) {
	n.T.Helper()
	expect.Eventually(n.T, "the figures of "+pod.Name, func(context.Context) error {
		var summary statsapi.Summary
		expect.NoError(n.T, json.Unmarshal([]byte(n.Fetch("/stats/summary")), &summary))
		for _, p := range summary.Pods {
			for _, c := range p.Containers {
				if p.PodRef.Name == pod.Name && c.Name == "main" && c.CPU != nil && c.Memory != nil && *c.Memory.WorkingSetBytes > 0 {
					return nil
				}
			}
		}
		return errors.New("there are none")
	})
}

func (n node) checkResize(pod *v1.Pod) {
	n.T.Helper()
	n.Patch(pod, `{"spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "800m", "memory": "128Mi"}}}]}}`, "resize")
	n.Await(pod, "be resized", func(pod *v1.Pod) bool {
		actual := harness.StatusOf(pod, "main").Resources
		return actual != nil && actual.Limits.Memory().String() == "128Mi"
	})
	if n.containers {
		const limits = `cd /sys/fs/cgroup; echo $(cut -d' ' -f1 cpu.max cpu/cpu.cfs_quota_us memory.max memory/memory.limit_in_bytes 2>/dev/null)`
		expect.Equal(n.T, "the container's limits", n.exec(pod, limits), "80000 134217728")
	}
}

// checkUndisturbed expects no status since this one to have told of any change in the pod's runs.
func (n node) checkUndisturbed(pod *v1.Pod) {
	n.T.Helper()
	versions := n.PodHistory.Of(pod.UID)
	for _, was := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		what := pod.Name + "-" + was.Name
		expect.Equal(n.T, "the starts of "+what, len(n.Notes(what, 1)), 1)
		for _, later := range versions[slices.Index(versions, pod):] {
			is := harness.StatusOf(later, was.Name)
			expect.Equal(n.T, "the ID of "+what, is.ContainerID, was.ContainerID)
			expect.Equal(n.T, "the state of "+what, is.State, was.State)
			expect.Equal(n.T, "the readiness of "+what, is.Ready && harness.Ready(later), true)
		}
	}
}

// checkRestart expects a second run of main, in the same sandbox.
func (n node) checkRestart(pod *v1.Pod, ending string) {
	n.T.Helper()
	again := n.Await(pod, "run again", func(pod *v1.Pod) bool { return harness.Restarted(pod) && harness.Ready(pod) })
	last := harness.StatusOf(again, "main").LastTerminationState
	if expect.Equal(n.T, "the adopted run's ending", harness.Ending(last), ending); last.Terminated != nil {
		expect.Equal(n.T, "the adopted run's ID", last.Terminated.ContainerID, harness.StatusOf(pod, "main").ContainerID)
	}
	expect.Equal(n.T, "the address of "+pod.Name, again.Status.PodIP, pod.Status.PodIP)
}
