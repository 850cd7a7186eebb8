package process

import (
	"context"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor"
)

// limits holds pods to their resource limits.
type limits struct{}

func openLimits(context.Context, *hostRuntime) (*limits, error) { return &limits{}, nil }

// watch looks after the pods until the provider is closed, and returns that provider.
func (l *limits) watch(pods *supervisor.Supervisor) provider.Provider { return pods }

// prepare returns the folders of the cgroups that a new run and its execs are to join.
func (l *limits) prepare(supervisor.Container) (cgroups []string, err error) { return nil, nil }

func (l *limits) postmortem(supervisor.Container) supervisor.Postmortem {
	return supervisor.Postmortem{}
}

func (l *limits) removeContainer(context.Context, supervisor.Container) error { return nil }

func (l *limits) removePod(context.Context, types.UID) error { return nil }

func (r *hostRuntime) Resize(context.Context, supervisor.Container) error { return nil }
