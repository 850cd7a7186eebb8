package podexec

import (
	"errors"
	"testing"
	"time"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
)

func TestOnlyTheBeginningOfAnExecHasALimit(t *testing.T) {
	t.Parallel()
	spec := Spec{Command: proc.Command{Args: []string{"sleep", "1000"}, Dir: t.TempDir()}, OCIRuntime: true}
	hasty := &Executor{beginTimeout: time.Millisecond}
	if err := hasty.Exec(t.Context(), spec, provider.Streams{}); !errors.Is(err, provider.ErrExecNotBegun) {
		t.Errorf("got %v", err)
	}
	patient := &Executor{beginTimeout: 3 * time.Second}
	check(t, patient.Exec(t.Context(), Spec{Command: proc.Command{Args: []string{"sleep", "3.5"}}}, provider.Streams{}))
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
