package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

const requestTimeout, metricsGroup = 30 * time.Second, "metrics.k8s.io"

func open(context.Context, Options, provider.Host) (provider.Provider, error) {
	return nil, errors.New("the cluster provider runs no pods yet")
}
