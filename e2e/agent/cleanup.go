package agent

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/shirou/gopsutil/v4/process"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
)

// DeletePods gives each pod of the node a second to stop. It returns nil once the
// agent has ended them all, so call it until it does.
func (a *Agent) DeletePods(ctx context.Context, client kubernetes.Interface) error {
	pods, err := client.CoreV1().Pods(metav1.NamespaceAll).List(ctx, metav1.ListOptions{FieldSelector: "spec.nodeName=" + a.Name})
	if err != nil {
		return err
	}
	var remaining []error
	for _, pod := range pods.Items {
		grace := pod.DeletionGracePeriodSeconds
		if grace != nil && *grace == 0 {
			continue // Only a finalizer keeps it.
		}
		remaining = append(remaining, fmt.Errorf("pod %s/%s is still there", pod.Namespace, pod.Name))
		if grace == nil || *grace > 1 {
			err := client.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, *metav1.NewDeleteOptions(1))
			if err != nil && !apierrors.IsNotFound(err) {
				return err
			}
		}
	}
	return errors.Join(remaining...)
}

// Sweep waits for the keeper and the pods' processes of a stopped agent to end. It
// kills those that outlast patience, and names them in its error. Then it removes the pods' cgroups.
func (a *Agent) Sweep(patience time.Duration) error {
	return errors.Join(a.sweepProcesses(patience), a.RemoveCgroups())
}

func (a *Agent) sweepProcesses(patience time.Duration) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(min(patience, 500*time.Millisecond)) {
		left, err := a.processes()
		if err != nil || len(left) == 0 {
			return err
		}
		if time.Now().Before(deadline) {
			continue
		}
		var killed []error
		for _, p := range left {
			command, _ := p.Cmdline()
			killed = append(killed, fmt.Errorf("process %d (%s) was left behind", p.Pid, command), p.Kill())
		}
		return errors.Join(killed...)
	}
}

// processes finds the keeper and the pods.
func (a *Agent) processes() ([]*process.Process, error) {
	pids, err := process.Pids()
	if err != nil {
		return nil, err
	}
	var found []*process.Process
	for _, pid := range pids {
		if p := (&process.Process{Pid: pid}); a.owns(p) && Alive(pid) {
			found = append(found, p)
		}
	}
	return found, nil
}

// owns takes a process that cannot be read for one that has ended, or another user's.
func (a *Agent) owns(p *process.Process) bool {
	if uids, _ := p.Uids(); len(uids) > 0 && uids[0] >= a.FirstUID && uids[0] < a.FirstUID+UIDsPerAgent {
		return true
	}
	inState := func(text string) bool {
		return strings.Contains(text+string(filepath.Separator), a.StateDir()+string(filepath.Separator))
	}
	if args, _ := p.CmdlineSlice(); len(args) > 1 && args[1] == "keeper" {
		return slices.ContainsFunc(args, inState)
	}
	env, _ := p.Environ()
	return slices.ContainsFunc(env, func(variable string) bool {
		return strings.HasPrefix(variable, "CONTAINER_SANDBOX_MOUNT_POINT=") && inState(variable)
	})
}

// Keeper returns the process of the agent's keeper.
func (a *Agent) Keeper() (*process.Process, error) {
	all, err := a.processes()
	if err != nil {
		return nil, err
	}
	for _, p := range all {
		if args, _ := p.CmdlineSlice(); len(args) > 1 && args[1] == "keeper" {
			return p, nil
		}
	}
	return nil, errors.New("no keeper is running")
}

// Alive reports whether a process exists and is more than a zombie.
func Alive(pid int32) bool {
	status, err := (&process.Process{Pid: pid}).Status()
	return err == nil && !slices.Contains(status, process.Zombie)
}
