package e2e

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/provider"
)

// counted is a pod that notes each of its starts under its home name, and needs a mirror.
func counted(n *harness.Node, name, script string) *v1.Pod {
	pod := n.Pod(name, `note starts "$POD"; `+script)
	harness.MainOf(pod).Env = append(harness.MainOf(pod).Env, fieldVar("POD", "metadata.name"))
	harness.Mount(pod, "secret", harness.SecretVolume("shared"))
	return pod
}

// churn makes a pod that exits and one that serves at each step, and deletes the
// server of two steps before.
func churn(ctx context.Context, n *harness.Node, round string) error {
	const steps, pace = 8, 600 * time.Millisecond
	for step := range steps {
		for kind, script := range map[string]string{"once": "exit 3", "server": harness.Idle} {
			if _, err := n.Pods.Create(ctx, counted(n, fmt.Sprint(kind, "-", round, step), script), metav1.CreateOptions{}); err != nil {
				return err
			}
		}
		if step >= 2 {
			if err := n.Pods.Delete(ctx, fmt.Sprint("server-", round, step-2), metav1.DeleteOptions{}); err != nil {
				return err
			}
		}
		time.Sleep(pace)
	}
	return nil
}

// remoteLeader waits for the node's election to have a winner other than the one given.
func remoteLeader(n *harness.Node, not string) (holder string) {
	n.T.Helper()
	expect.Eventually(n.T, "a new leader", func(ctx context.Context) error {
		lease, err := n.Admin.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, "vkubelet-"+n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if holder = *cmp.Or(lease.Spec.HolderIdentity, new("")); holder == "" || holder == not {
			return fmt.Errorf("the holder is %q", holder)
		}
		return nil
	})
	return holder
}

func TestRemoteFailoverUnderChurnLosesAndDoublesNoPod(t *testing.T) {
	t.Parallel()
	const completions = 4
	r := harness.StartRemote(t)
	n := r.NewHome("VKUBELET_LEADER_ELECT=true")
	n.ActAs(controlplane.Admin())
	n.SetSecret("shared", map[string]string{"key": "value"})
	n.Start()
	steady := n.Run(counted(n, "steady", harness.Idle))

	leader, holder := n, remoteLeader(n, "")
	for _, round := range []struct {
		name string
		end  func(*harness.Node)
	}{{"stop", (*harness.Node).Stop}, {"kill", (*harness.Node).Kill}} {
		standby := n.Standby()
		standby.Launch()
		_, err := n.Admin.BatchV1().Jobs(n.Name).Create(t.Context(), &batchv1.Job{
			ObjectMeta: harness.Named("job-" + round.name),
			Spec: batchv1.JobSpec{
				Completions: new(int32(completions)), Parallelism: new(int32(2)),
				Template: template(n, counted(n, "job", "sleep 1"), v1.RestartPolicyNever),
			},
		}, metav1.CreateOptions{})
		expect.NoError(t, err)
		churned := make(chan error, 1)
		go func() { churned <- churn(t.Context(), n, round.name) }()

		// The leader ends just as it hands a pod over.
		n.PodHistory.Await(t, "the churn to be under way", func(v harness.Version[*v1.Pod]) bool {
			return v.Object.Name == "once-"+round.name+"3" && provider.SubmissionOf(v.Object).Stage != ""
		})
		round.end(leader)
		leader, holder = standby, remoteLeader(n, holder)
		leader.AwaitServing()
		expect.NoError(t, <-churned)
		n.Kubectl("wait", "--for=condition=Complete", "--timeout="+expect.Patience.String(), "job/job-"+round.name)
		expect.Equal(t, "exec after "+round.name, n.Kubectl("exec", steady.Name, "--", "cat", "secret/key"), "value")
	}

	var pods, kept []*v1.Pod
	jobPods := 0
	for _, v := range n.PodHistory.Latest() {
		pod := v.Object
		pods = append(pods, pod)
		switch kind, _, _ := strings.Cut(pod.Name, "-"); {
		case pod.DeletionTimestamp != nil:
			n.AwaitGone(pod)
			continue
		case kind == "once":
			expect.Equal(t, "the end of pod "+pod.Name, endingOf(n.Await(pod, "finish", harness.Finished)), "Error 3")
		case kind == "job":
			jobPods++
			expect.Equal(t, "the end of pod "+pod.Name, endingOf(n.Await(pod, "finish", harness.Finished)), "Completed 0")
		default:
			expectUndisturbed(n, n.Await(pod, "be Ready", harness.Ready))
		}
		kept = append(kept, pod)
	}
	expect.Equal(t, "the Jobs' pods", jobPods, 2*completions)
	for _, pod := range kept {
		awaitTrue(t, "a start of pod "+pod.Name, func() bool { return slices.Contains(n.Notes("starts", 1), pod.Name) })
	}

	namespace := r.AwaitTwin(t, steady, "be Ready", harness.Ready).Namespace
	awaitTrue(t, "the pods to go", func() bool { return n.DeletePods(t.Context(), n.Admin) == nil })
	awaitRemoteClean(r, namespace)
	starts := n.Notes("starts", 1)
	expect.Equal(t, "starts, against pods that started", slices.Sorted(slices.Values(starts)), slices.Compact(slices.Sorted(slices.Values(starts))))
	for _, pod := range pods {
		if twins := r.Twins(pod); len(twins) > 1 {
			t.Errorf("pod %s has had %d remote pods", pod.Name, len(twins))
		}
	}
}
