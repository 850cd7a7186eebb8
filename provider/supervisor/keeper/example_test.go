package keeper_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

// This runs a host process under a keeper, and kills it. The program must pass its command "keeper"
// to package daemon.
func Example() {
	ctx := context.Background()
	stateDir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	client, err := keeper.Open(keeper.Config{StateDir: stateDir})
	if err != nil {
		log.Fatal(err)
	}

	task := keeper.Spec{ID: "web-0", Args: []string{"sleep", "60"}, LogPath: filepath.Join(stateDir, "web-0.log")}
	if err := client.Start(ctx, task); err != nil {
		log.Fatal(err)
	}
	// From here on, the task would outlive this program.
	state, err := client.State(task.ID)
	fmt.Println(state.Phase, err)

	if err := client.Kill(ctx, task.ID); err != nil {
		log.Fatal(err)
	}
	state, err = client.State(task.ID)
	fmt.Println(state.Phase, state.ExitCode, err)

	if err := client.Shutdown(ctx); err != nil {
		log.Fatal(err)
	}
	_ = os.RemoveAll(stateDir)
	// Output:
	// Running <nil>
	// Exited 137 <nil>
}
