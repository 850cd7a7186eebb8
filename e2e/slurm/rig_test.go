package slurm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// node is a harness node whose agent is slurmsite.User's, and whose pods are busybox containers.
type node struct {
	*harness.Node
	// shared is the agent's VKUBELET_SLURM_SHARED_DIR.
	shared string
	// scratch is behind Scratch, and is the one allowed host path.
	scratch string
}

// newNode prepares a node without starting its agent. The test fails if a job outlasts its pod.
func newNode(t *testing.T, env ...string) node {
	t.Helper()
	user := slurmsite.User()
	shared, err := user.MkdirTemp()
	expect.NoError(t, err)
	scratch, err := user.MkdirTemp()
	expect.NoError(t, err)
	settings := slices.Concat(slurmsite.AgentEnv(shared), []string{"VKUBELET_ALLOWED_HOST_PATHS=" + scratch}, env)
	n := node{Node: harness.NewNode(t, settings...), shared: shared, scratch: scratch}
	n.User = user.Credential()
	expect.NoError(t, errors.Join(
		n.GiveToUser(),
		// The compute node does not have the harness's folder.
		os.Remove(n.Scratch("")), os.Symlink(scratch, n.Scratch("")),
	))
	n.AfterStop = n.awaitNoJobs
	t.Cleanup(n.reportJobs)
	return n
}

// startNode returns a Ready node.
func startNode(t *testing.T, env ...string) node {
	t.Helper()
	n := newNode(t, env...)
	n.Start()
	return n
}

// in returns the node for use in a subtest.
func (n node) in(t *testing.T) node {
	n.Node = n.In(t)
	return n
}

// idle runs until it is asked to stop, even as PID 1.
const idle = "trap 'exit 0' TERM; idle"

// container runs a script that has the harness's await, note and idle.
func (n node) container(name, script string) v1.Container {
	return v1.Container{
		Name: name, Image: site.busybox, Command: harness.Shell(script),
		Env:          []v1.EnvVar{{Name: "SCRATCH", Value: "/scratch"}},
		VolumeMounts: []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}},
	}
}

// pod runs the script once in a container called main.
func (n node) pod(name, script string) *v1.Pod {
	pod := n.Pod(name, "")
	pod.Spec.Containers[0] = n.container("main", script)
	pod.Spec.Volumes = []v1.Volume{{Name: "scratch", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: n.scratch}}}}
	return pod
}

// exec runs a script in the pod's main container.
func (n node) exec(pod *v1.Pod, script string) string {
	n.T.Helper()
	return strings.TrimSpace(n.Kubectl("exec", pod.Name, "--container=main", "--", "sh", "-c", script))
}

// runAs expects a program to succeed on the login node, and returns its output.
func runAs(t *testing.T, user slurmsite.Account, program string, args ...string) string {
	t.Helper()
	// The test's context has ended by the time of its clean-ups.
	ctx, cancel := context.WithTimeout(context.Background(), expect.Patience)
	defer cancel()
	return strings.TrimSpace(harness.Succeed(t, user.Command(ctx, program, args...)))
}

// occupy submits a job of the stranger's with sbatch's options, and waits until it runs.
// It holds its resources until release is called, or the test ends.
func occupy(t *testing.T, options ...string) (release func()) {
	t.Helper()
	stranger := slurmsite.Stranger()
	id := runAs(t, stranger, "sbatch", append(options, "--parsable", "--no-requeue", "--wrap=exec sleep 3600")...)
	release = func() { runAs(t, stranger, "scancel", "--quiet", id) }
	t.Cleanup(release)
	expect.Eventually(t, "the stranger's job to run", func(context.Context) error {
		if state := runAs(t, stranger, "squeue", "--noheader", "--format=%T", "--jobs="+id); state != "RUNNING" {
			return fmt.Errorf("it is %s", state)
		}
		return nil
	})
	return release
}

// slurmJob is a line of squeue.
type slurmJob struct{ id, state, workDir string }

// jobs lists the node's jobs in the states, as squeue names them. Slurm forgets a job
// five minutes after its end.
func (n node) jobs(states string) []slurmJob {
	n.T.Helper()
	var jobs []slurmJob
	for line := range strings.Lines(runAs(n.T, slurmsite.User(), "squeue", "--noheader", "--states="+states, "--format=%i %T %Z")) {
		fields := strings.Fields(line)
		if strings.HasPrefix(fields[2], n.shared+"/") {
			jobs = append(jobs, slurmJob{id: fields[0], state: fields[1], workDir: fields[2]})
		}
	}
	return jobs
}

// awaitJob returns the pod's job once it has been submitted.
func (n node) awaitJob(pod *v1.Pod) (job slurmJob) {
	n.T.Helper()
	expect.Eventually(n.T, "the job of pod "+pod.Name, func(context.Context) error {
		for _, job = range n.jobs("all") {
			if filepath.Base(job.workDir) == string(pod.UID) {
				return nil
			}
		}
		return errors.New("there is none")
	})
	return job
}

func (n node) awaitNoJobs() {
	ctx, cancel := context.WithTimeout(context.Background(), expect.Patience/2)
	defer cancel()
	left := n.jobs(unfinished)
	for ticks := time.Tick(200 * time.Millisecond); len(left) > 0 && ctx.Err() == nil; <-ticks {
		left = n.jobs(unfinished)
	}
	for _, job := range left {
		n.T.Errorf("job %s is still %s after its pod has gone", job.id, job.state)
		runAs(n.T, slurmsite.User(), "scancel", "--quiet", job.id)
	}
}

// unfinished are the states of a job that has yet to end.
const unfinished = "pending,running,completing"

// reportJobs logs the jobs' own output after a failure, before it goes with the pods.
func (n node) reportJobs() {
	if !n.T.Failed() {
		return
	}
	var outputs []string
	_ = filepath.WalkDir(n.shared, func(path string, _ fs.DirEntry, _ error) error { // What can be read will do.
		if filepath.Ext(path) == ".out" {
			outputs = append(outputs, path)
		}
		return nil
	})
	for _, path := range outputs[:min(len(outputs), 12)] {
		n.T.Logf("the job's output in %s:\n%s", filepath.Base(path), child.Tail(path, 30))
	}
}
