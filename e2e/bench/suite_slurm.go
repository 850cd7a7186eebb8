package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
)

// bareScript is the least job that runs the pods' command in their image. It prints a line once it does.
const bareScript = `#!/bin/sh
exec apptainer exec --containall --no-init "$1" /bin/sh -c "echo running now; trap 'exit 0' TERM; sleep 1000000 & wait"
`

// slurmBench is a slurm node, and the folders of its user.
type slurmBench struct {
	*arena
	node *contender
	// shared is the agent's, and work is the bare jobs'.
	shared, work string
}

func (b *bench) slurmSuite(ctx context.Context) (table, error) {
	t := newTable("`slurm` provider", []string{vkubelet, sbatch})
	if _, err := slurmsite.Start(ctx, b.images); err != nil {
		return t, err
	}
	err := b.inArena(ctx, machine.IP, func(ctx context.Context, a *arena) error {
		say("slurm: measuring %s and %s in turns", vkubelet, sbatch)
		s, err := a.startSlurmNode(ctx)
		if err != nil {
			return err
		}
		defer s.node.stop()
		// The first pod pulls the image.
		if err := s.measurePod(ctx, samples{}); err != nil {
			return err
		}
		for range a.serial {
			if err := s.measurePod(ctx, t.Samples[vkubelet]); err != nil {
				return err
			}
			if err := s.measureBareJob(ctx, t.Samples[sbatch]); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return t, err
	}
	ours := t.Samples[vkubelet]
	ours.add(addedTime, median(ours[oneReady])-median(t.Samples[sbatch][oneReady]))
	t.compare(oneReady, "one pod, create to Ready; one job, `sbatch` to its command", "ms", sbatch, nil)
	t.compare(addedTime, "the difference", "ms", sbatch, atMost(2000))
	t.compare(ownMemory, "anonymous memory of vkubelet's processes in the job", "MiB", sbatch, atMost(20))
	t.compare(jobMemory, "anonymous memory of the whole job", "MiB", sbatch, nil)
	return t, t.noteSlurmVersions(ctx)
}

func (t *table) noteSlurmVersions(ctx context.Context) error {
	versions, err := slurmsite.User().Output(ctx, "sh", "-ec", "sbatch --version; apptainer --version")
	t.Notes = append(t.Notes, "Versions: "+strings.ReplaceAll(versions, "\n", "; ")+".")
	return err
}

func (a *arena) startSlurmNode(ctx context.Context) (s slurmBench, err error) {
	user := slurmsite.User()
	s.arena = a
	if s.shared, err = user.MkdirTemp(); err != nil {
		return s, err
	}
	if s.work, err = user.MkdirTemp(); err != nil {
		return s, err
	}
	if s.node, err = a.newContender(vkubelet, []string{vkubelet}, controlplane.Node(vkubelet), a.programs.vkubelet); err != nil {
		return s, err
	}
	// The tests poll Slurm far more often than a site would accept, which must not help here.
	env := append(slurmsite.AgentEnv(s.shared), "VKUBELET_SLURM_POLL_PERIOD=30s")
	node := &agent.Agent{
		Binary: a.programs.vkubelet, Name: vkubelet, Dir: s.node.dir, FirstUID: agent.RandomFirstUID(),
		Env: append(env, a.env...), User: user.Credential(),
	}
	if err := errors.Join(node.GiveToUser(), os.WriteFile(s.script(), []byte(bareScript), 0o644)); err != nil {
		return s, err
	}
	if _, err := a.launch(s.node, node.Subcommand()); err != nil {
		return s, err
	}
	return s, a.awaitNodes(ctx, s.node)
}

func (s slurmBench) script() string { return filepath.Join(s.work, "job.sh") }

func (s slurmBench) measurePod(ctx context.Context, into samples) error {
	names, took, err := s.startPods(ctx, s.node, 1)
	if err != nil {
		return err
	}
	into.add(oneReady, milliseconds(took))
	own, whole, err := s.anonymousMemory(ctx)
	if err != nil {
		return err
	}
	if own == 0 {
		return errors.New("no process of vkubelet was found in the job")
	}
	into.add(ownMemory, own)
	into.add(jobMemory, whole)
	if _, err := s.deletePods(ctx, names); err != nil {
		return err
	}
	return s.awaitEmptyQueue(ctx)
}

func (s slurmBench) measureBareJob(ctx context.Context, into samples) error {
	images, err := filepath.Glob(filepath.Join(s.shared, "*", "images", "*.sqfs"))
	if len(images) != 1 {
		return errors.Join(fmt.Errorf("the cache should hold one image, and has %q", images), err)
	}
	user := slurmsite.User()
	began := time.Now()
	id, err := user.Output(ctx, "sbatch", "--parsable", "--chdir="+s.work, s.script(), images[0])
	if err != nil {
		return err
	}
	var output []byte
	err = wait.PollUntilContextTimeout(ctx, 2*time.Millisecond, s.stepPatience, true, func(context.Context) (bool, error) {
		output, _ = os.ReadFile(filepath.Join(s.work, "slurm-"+id+".out"))
		return bytes.Contains(output, []byte("running now")), nil
	})
	if err != nil {
		return fmt.Errorf("the bare job did not start: %w\n%s", err, output)
	}
	into.add(oneReady, milliseconds(time.Since(began)))
	_, whole, err := s.anonymousMemory(ctx)
	if err != nil {
		return err
	}
	into.add(jobMemory, whole)
	if _, err := user.Output(ctx, "scancel", id); err != nil {
		return err
	}
	return s.awaitEmptyQueue(ctx)
}

func (s slurmBench) awaitEmptyQueue(ctx context.Context) error {
	return wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, s.stepPatience, true, func(ctx context.Context) (bool, error) {
		jobs, err := slurmsite.User().Output(ctx, "squeue", "--noheader")
		return jobs == "", err
	})
}

// anonymousMemory measures, in MiB, the only job once it has settled: the processes that run
// the agent's copy of its binary, and all of the user's but the agent.
func (s slurmBench) anonymousMemory(ctx context.Context) (own, whole float64, err error) {
	if err := pause(ctx, 2*time.Second); err != nil {
		return 0, 0, err
	}
	processes, err := procfs.AllProcs()
	for _, process := range processes {
		executable, _ := process.Executable()
		// One that cannot be read has just ended.
		status, err := process.NewStatus()
		if err != nil || status.UIDs[0] != uint64(slurmsite.User().UID) || executable == s.programs.vkubelet {
			continue
		}
		mebibytes := float64(status.RssAnon) / (1 << 20)
		whole += mebibytes
		if strings.HasPrefix(executable, s.shared+"/") {
			own += mebibytes
		}
	}
	return own, whole, err
}
