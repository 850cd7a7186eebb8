package server

import (
	"errors"
	"fmt"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

var errLimit = errors.New("the gateway is at its limit of connections")

// limiter counts open connections. The kubelet APIs have an eighth of the total, and one node a quarter
// of that. Services have the rest, in both directions: one node may have half of it, and one pod a quarter.
type limiter struct {
	kubelets, services int

	mu       sync.Mutex
	open     map[account]int
	byTarget map[gateway.Target]int
}

// account is a share, one node's part of it, or one pod's. A pod is counted with its node, so that no other node can spend in its name.
type account struct {
	kubelet bool
	node    string
	pod     types.UID
}

type limit struct {
	account account
	most    int
	whose   string
}

func newLimiter(total int) *limiter {
	return &limiter{kubelets: total / 8, services: total - total/8, open: map[account]int{}, byTarget: map[gateway.Target]int{}}
}

func (l *limiter) limitsOn(node string, request gateway.Request) []limit {
	if request.Target == gateway.KubeletAPI {
		return []limit{
			{account{kubelet: true, node: node}, l.kubelets / 4, "one node's kubelet API"},
			{account{kubelet: true}, l.kubelets, "all kubelet APIs"},
		}
	}
	return []limit{
		{account{node: node, pod: request.Pod}, l.services / 4, "one pod"},
		{account{node: node}, l.services / 2, "one node's pods"},
		{account{}, l.services, "all pods"},
	}
}

// acquire never waits. Its error wraps errLimit.
func (l *limiter) acquire(node string, request gateway.Request) (release func(), err error) {
	limits := l.limitsOn(node, request)
	add := func(n int) {
		l.byTarget[request.Target] += n
		for _, limit := range limits {
			if l.open[limit.account] += n; l.open[limit.account] == 0 {
				delete(l.open, limit.account)
			}
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, limit := range limits {
		if l.open[limit.account] >= limit.most {
			return nil, fmt.Errorf("%w for %s, which is %d", errLimit, limit.whose, limit.most)
		}
	}
	add(1)
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		add(-1)
	}, nil
}

func (l *limiter) count(target gateway.Target) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byTarget[target]
}
