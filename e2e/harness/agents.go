package harness

import (
	"sync"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
)

// agents remembers every run of an agent, for a suite that is cut short: pods and
// keepers are made to outlive whoever started them.
type agents struct {
	mu   sync.Mutex
	runs map[*child.Process]*agent.Agent
}

func (s *agents) start(a *agent.Agent) (*child.Process, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	process, err := a.Start()
	if err != nil {
		return nil, err
	}
	if s.runs == nil {
		s.runs = map[*child.Process]*agent.Agent{}
	}
	s.runs[process] = a
	return process, nil
}

// abandon kills all agents, keepers and pods. It keeps the lock, so that no test starts another.
func (s *agents) abandon() {
	s.mu.Lock()
	for process := range s.runs {
		process.Kill()
	}
	for _, a := range s.runs {
		_ = a.Sweep(0) // Its error lists what it killed.
	}
}
