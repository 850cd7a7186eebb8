package slurm

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/expect"
	"github.com/vkubelet/vkubelet/e2e/harness"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

func (n node) doctorTrial(env ...string) *exec.Cmd {
	cmd := n.Subcommand("doctor", "--trial")
	cmd.Env = append(cmd.Env, env...)
	return cmd
}

// expectNoTrial fails if a trial has left a job or a file behind.
func (n node) expectNoTrial() {
	n.T.Helper()
	for _, job := range n.jobs(unfinished) {
		expect.Lacks(n.T, "the folder of job "+job.id, job.workDir, "_trial")
	}
	left, err := filepath.Glob(filepath.Join(n.shared, "_trial*"))
	expect.NoError(n.T, err)
	expect.Equal(n.T, "what the trial has left", strings.Join(left, " "), "")
}

// withSingleSpaces undoes the columns of doctor's output.
func withSingleSpaces(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestDoctorRunsATrialBesideTheAgent(t *testing.T) {
	t.Parallel()
	n := startNode(t)
	pod := n.Await(n.Create(n.pod("bystander", idle)), "be Ready", harness.Ready)

	report := withSingleSpaces(harness.Execute(t, n.doctorTrial()).Stdout)
	expect.Contains(t, "the report", report, "ok provider", "ok partition batch is up", "ok compute node compute runs",
		"ok container", "ok link", "ok exec in jobs", "ok egress")
	n.expectNoTrial()
	expect.Equal(t, "exec in the agent's pod", n.exec(pod, "echo undisturbed"), "undisturbed")
}

func TestDoctorNamesWhatASiteLacks(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	// The compute node has a /tmp of its own.
	local, err := os.MkdirTemp("/tmp", "login-only")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(local) })
	expect.NoError(t, os.Chown(local, slurmsite.User().UID, slurmsite.User().UID))

	for setting, want := range map[string][]string{
		"PATH=/nowhere":                      {"FAIL provider PATH lacks Slurm's sbatch", "skip trial"},
		"VKUBELET_SLURM_SHARED_DIR=/usr/x":   {"FAIL provider this user cannot write to /usr", "fix: set VKUBELET_SLURM_SHARED_DIR"},
		"VKUBELET_SLURM_PARTITION=nope":      {`FAIL provider no partition is named "nope"`, "fix: set VKUBELET_SLURM_PARTITION"},
		"VKUBELET_SLURM_SHARED_DIR=" + local: {"FAIL compute node", "fix: set VKUBELET_SLURM_SHARED_DIR"},
		"VKUBELET_SLURM_SCRATCH_DIR=/usr":    {"ok compute node", "FAIL container", "fix: set VKUBELET_SLURM_SCRATCH_DIR"},
	} {
		outcome := harness.Execute(t, n.doctorTrial(setting))
		expect.Contains(t, "the report with "+setting, withSingleSpaces(outcome.Stdout), want...)
		expect.Equal(t, "the exit code with "+setting, outcome.Code, 1)
	}
	n.expectNoTrial()
}

func TestInterruptedTrialLeavesNothing(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	wrappers := filepath.Join(n.scratch, "bin")
	expect.NoError(t, os.Mkdir(wrappers, 0o755))
	expect.NoError(t, os.WriteFile(filepath.Join(wrappers, "sbatch"), []byte("#!/bin/sh\nPATH=${PATH#*:} exec sbatch --hold \"$@\"\n"), 0o755))
	path := runAs(t, slurmsite.User(), "printenv", "PATH")

	log := filepath.Join(t.TempDir(), "doctor.log")
	doctor, err := child.Start(n.doctorTrial("PATH="+wrappers+":"+path), log)
	expect.NoError(t, err)
	t.Cleanup(doctor.Kill)
	shows := func(text string) {
		t.Helper()
		expect.Eventually(t, "doctor to show "+text, func(context.Context) error {
			if output := child.Tail(log, 100); !strings.Contains(output, text) {
				return errors.New(output)
			}
			return nil
		})
	}
	shows("it waits in the queue: JobHeldUser")
	expect.Equal(t, "the jobs that wait", len(n.jobs("pending")), 1)
	expect.NoError(t, doctor.Signal(os.Interrupt))
	shows("Failed: ")
	shows("the trial was given up")
	n.expectNoTrial()
}

func TestLoginNodeNeedsNoApptainer(t *testing.T) {
	t.Parallel()
	// On the compute node, which has a /tmp of its own, PATH leads past this one to the real one.
	local, err := os.MkdirTemp("/tmp", "login-only")
	expect.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(local) })
	expect.NoError(t, errors.Join(os.Chmod(local, 0o755), os.Symlink("/bin/false", filepath.Join(local, "apptainer"))))
	n := startNode(t, "PATH="+local+":"+slurmsite.Path)
	expect.Equal(t, "a pod's phase", n.Await(n.Create(n.pod("plain", "true")), "finish", harness.Finished).Status.Phase, v1.PodSucceeded)
	expect.Contains(t, "the report", withSingleSpaces(harness.Execute(t, n.Subcommand("doctor")).Stdout), "warn Apptainer")
}
