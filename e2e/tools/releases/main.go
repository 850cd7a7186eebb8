// Releases builds the released commits ahead of the upgrade tests. Run it in the e2e folder.
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/vkubelet/vkubelet/e2e/tools"
)

func main() {
	if _, err := tools.InstallReleases(context.Background(), "tools", os.Stderr); err != nil {
		fmt.Fprintln(os.Stderr, "releases:", err)
		os.Exit(1)
	}
}
