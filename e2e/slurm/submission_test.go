package slurm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/provider"
)

// wrap has the agent's next run find a script in place of one of Slurm's commands. The script has the
// real command in $real, and the folder of Scratch in $scratch.
func (n node) wrap(command, script string) {
	n.T.Helper()
	text := fmt.Sprintf("#!/bin/sh\nreal=/usr/bin/%s scratch=%s\n%s\nexec $real \"$@\"\n", command, n.scratch, script)
	expect.NoError(n.T, harness.WriteFile(filepath.Join(n.scratch, command), []byte(text), 0o755))
	n.Env = append(n.Env, "PATH="+n.scratch+":"+slurmsite.Path)
}

// jobStates lists the states of all jobs that were ever submitted for the pod.
func (n node) jobStates(pod *v1.Pod) (states []string) {
	for _, job := range n.jobs("all") {
		if filepath.Base(job.workDir) == string(pod.UID) {
			states = append(states, job.state)
		}
	}
	return states
}

func (n node) awaitJobStates(pod *v1.Pod, want ...string) {
	n.T.Helper()
	expect.Eventually(n.T, fmt.Sprint("the jobs of pod ", pod.Name, " to be ", want), func(context.Context) error {
		if got := n.jobStates(pod); strings.Join(got, " ") != strings.Join(want, " ") {
			return fmt.Errorf("they are %v", got)
		}
		return nil
	})
}

func (n node) awaitNoFiles(pod *v1.Pod) {
	n.T.Helper()
	expect.Eventually(n.T, "the files of pod "+pod.Name+" to go", func(context.Context) error {
		left, err := filepath.Glob(filepath.Join(n.shared, "*", "*", string(pod.UID)+"*"))
		if len(left) > 0 {
			return fmt.Errorf("%v are left", left)
		}
		return err
	})
}

func waitingMessage(pod *v1.Pod) string {
	if waiting := harness.StatusOf(pod, "main").State.Waiting; waiting != nil {
		return waiting.Message
	}
	return ""
}

func isHeld(pod *v1.Pod) bool { return strings.Contains(waitingMessage(pod), "JobHeldUser") }

func TestQueuedPods(t *testing.T) {
	t.Parallel()
	n := newNode(t, "VKUBELET_RESYNC_PERIOD=1s")
	n.wrap("sbatch", `set -- --hold "$@"`)
	n.Start()
	user := slurmsite.User()
	foreign := runAs(t, user, "sbatch", "--parsable", "--hold", "--chdir="+n.scratch, "--job-name="+n.Name+"/deleted", "--wrap=true")
	t.Cleanup(func() { runAs(t, user, "scancel", foreign) })

	lacking := n.pod("lacking", "true")
	harness.Mount(lacking, "secret", harness.SecretVolume("later"))
	unpulled := n.pod("unpulled", "true")
	harness.MainOf(unpulled).Image += "-absent"
	late := n.pod("late", "true")
	late.Spec.ActiveDeadlineSeconds = new(int64(5))
	lacking, unpulled, late = n.Create(lacking), n.Create(unpulled), n.Create(late)
	deleted, cancelled, orphan, stray := n.Create(n.pod("deleted", "true")), n.Create(n.pod("cancelled", "true")), n.Create(n.pod("orphan", "true")), n.Create(n.pod("stray", "true"))

	shown := n.Await(deleted, "show Slurm's reason", isHeld)
	expect.Contains(t, "its message", waitingMessage(shown), "job "+n.awaitJob(deleted).id)
	n.Delete(deleted)
	n.AwaitGone(deleted)
	n.awaitJobStates(deleted, "CANCELLED")
	n.awaitNoFiles(deleted)

	runAs(t, user, "scancel", n.awaitJob(cancelled).id)
	expect.Equal(t, "the reason after scancel", n.Await(cancelled, "fail", harness.Finished).Status.Reason, "Cancelled")
	expect.Equal(t, "the reason of a pod that queued past its deadline", n.Await(late, "fail", harness.Finished).Status.Reason, "DeadlineExceeded")

	n.AwaitEvent(lacking, "FailedMount")
	n.Await(unpulled, "back off", harness.Waiting("ImagePullBackOff"))
	expect.Equal(t, "jobs of pods that cannot begin", len(n.jobStates(lacking))+len(n.jobStates(unpulled)), 0)
	n.Patch(unpulled, fmt.Sprintf(`{"spec": {"containers": [{"name": "main", "image": %q}]}}`, site.busybox))
	n.Await(unpulled, "be queued with its new image", isHeld)

	// The Secret's value is in base64 in the file.
	const value, encoded = "swordfish", "c3dvcmRmaXNo"
	n.SetSecret("later", map[string]string{"key": value})
	n.Await(lacking, "be queued", isHeld)
	holdsSecret := func() bool {
		manifest, err := os.ReadFile(filepath.Join(n.awaitJob(lacking).workDir, "manifest.json"))
		expect.NoError(t, err)
		return strings.Contains(string(manifest), encoded)
	}
	expect.Equal(t, "the queued job's folder has the Secret", holdsSecret(), true)
	runAs(t, user, "scancel", n.awaitJob(lacking).id)
	expect.Eventually(t, "the Secret to leave the ended job's folder", func(context.Context) error {
		if holdsSecret() {
			return errors.New("it is still there")
		}
		return nil
	})

	n.Await(orphan, "be queued", isHeld)
	n.Await(stray, "be queued", isHeld)
	n.Kill()
	n.DeleteWithin(orphan, 0)
	n.DeleteWithin(stray, 0)
	expect.NoError(t, os.RemoveAll(n.awaitJob(stray).workDir))
	n.Start()
	for _, pod := range []*v1.Pod{orphan, stray} {
		n.awaitJobStates(pod, "CANCELLED")
		n.awaitNoFiles(pod)
	}
	expect.Equal(t, "the jobs of a pod that was queued across the restart", n.jobStates(unpulled), []string{"PENDING"})
	expect.Equal(t, "the user's other job", runAs(t, user, "squeue", "--noheader", "--format=%T", "--jobs="+foreign), "PENDING")
}

// faultySbatch fails by the pod's name, once for each.
const faultySbatch = `
timeout() { echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1; }
first() { mkdir "$scratch/$1" 2>/dev/null; }
case "$*" in
*/refused\ *) set -- --constraint=absent "$@" ;;
*/unanswered\ *) first unanswered && { $real "$@" >/dev/null; timeout; } ;;
*/hanging\ *) first hanging && { $real "$@" >/dev/null; exec sleep 600; } ;;
*/limited\ *) first limited && { echo 'sbatch: error: Batch job submission failed: Resource temporarily unavailable' >&2; exit 1; } ;;
*/delayed\ *) first delayed && { cat >"$scratch/delayed/script"; printf '%s\0' "$@" >"$scratch/delayed/args"; timeout; } ;;
esac`

func TestFaultySubmissionsRunEachPodOnce(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.wrap("sbatch", faultySbatch)
	n.Start()
	pods := map[string]*v1.Pod{}
	for _, name := range []string{"hanging", "refused", "unanswered", "limited", "delayed"} {
		pods[name] = n.Create(n.pod(name, "note "+name+"-runs once; await end"))
	}

	refused := n.Await(pods["refused"], "fail", harness.Finished)
	expect.Equal(t, "the reason of a refusal", refused.Status.Reason, provider.ReasonSubmissionRefused)
	expect.Contains(t, "its message", refused.Status.Message, "Invalid feature specification")
	delete(pods, "refused")
	for _, pod := range pods {
		n.Await(pod, "be Ready", harness.Ready)
	}

	// The request that was given up reaches Slurm after all, once to wait and once to start.
	for _, option := range []string{"--hold", "--no-requeue"} {
		runAs(t, slurmsite.User(), "sh", "-c", `cd "$1" && xargs -0 -a args sbatch "$2" <script`, "sh", n.Scratch("delayed"), option)
	}
	expect.Eventually(t, "the surplus jobs to end", func(context.Context) error {
		if left := len(n.jobs(unfinished)); left != len(pods) {
			return fmt.Errorf("%d jobs are left", left)
		}
		return nil
	})

	// The next agent finds two binaries of older releases, one of which a job runs.
	n.Kill()
	workDir := n.awaitJob(pods["limited"]).workDir
	used, unused := filepath.Join(workDir, "../../bin/vkubelet-used"), filepath.Join(workDir, "../../bin/vkubelet-unused")
	expect.NoError(t, errors.Join(os.WriteFile(used, nil, 0o700), os.WriteFile(unused, nil, 0o700)))
	runAs(t, slurmsite.User(), "sed", "-i", `s|"binary":"[^"]*"|"binary":"`+used+`"|`, filepath.Join(workDir, "manifest.json"))
	n.Start()
	expect.Eventually(t, "the unused binary to go", func(context.Context) error {
		if _, err := os.Stat(unused); err == nil {
			return errors.New("it is still there")
		}
		return nil
	})

	n.Release("end")
	for name, pod := range pods {
		expect.Equal(t, "the phase of pod "+name, n.Await(pod, "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
		expect.Equal(t, "the runs of pod "+name, n.Notes(name+"-runs", 1), []string{"once"})
		if name != "delayed" {
			expect.Equal(t, "the jobs of pod "+name, len(n.jobStates(pod)), 1)
		}
	}
	_, err := os.Stat(used)
	expect.NoError(t, err)
}

func withLimit(pod *v1.Pod, name v1.ResourceName, quantity string) *v1.Pod {
	harness.MainOf(pod).Resources.Limits = v1.ResourceList{name: resource.MustParse(quantity)}
	return pod
}
