package process

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// cgroups is what the host offers of them. The exported methods are cgroup.HostTree's.
type cgroups interface {
	// AddContainer returns a noCgroupError for a run that must do without.
	AddContainer(c supervisor.Container) (dirs []string, err error)
	Holds(c supervisor.Container) bool
	Resize(c supervisor.Container) error
	Usage(c supervisor.Container) (supervisor.Usage, error)
	OOMKilled(c supervisor.Container) bool
	RemoveContainer(c supervisor.Container) error
	Pods() []types.UID
	RemovePod(uid types.UID) error
	Reset() error
	// admitsExecs says why the agent's own children could not join a cgroup.
	admitsExecs() error
	// whyCPUIsFree is nil if a CPU limit holds for the run.
	whyCPUIsFree(c supervisor.Container) error
}

// noCgroupError says why a run can have no cgroup.
type noCgroupError struct{ cause error }

func (e noCgroupError) Error() string { return e.cause.Error() }

// noCgroups stands for those of a host that offers none.
type noCgroups struct{ cause error }

func (n noCgroups) AddContainer(supervisor.Container) ([]string, error) {
	return nil, noCgroupError(n)
}

func (n noCgroups) Usage(supervisor.Container) (supervisor.Usage, error) {
	return supervisor.Usage{}, n.cause
}

func (n noCgroups) Resize(supervisor.Container) error        { return n.cause }
func (n noCgroups) admitsExecs() error                       { return n.cause }
func (n noCgroups) whyCPUIsFree(supervisor.Container) error  { return n.cause }
func (noCgroups) Holds(supervisor.Container) bool            { return false }
func (noCgroups) OOMKilled(supervisor.Container) bool        { return false }
func (noCgroups) RemoveContainer(supervisor.Container) error { return nil }
func (noCgroups) Pods() []types.UID                          { return nil }
func (noCgroups) RemovePod(types.UID) error                  { return nil }
func (noCgroups) Reset() error                               { return nil }
