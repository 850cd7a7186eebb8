//go:build !linux

package apptainer

import (
	"fmt"
	"os"
)

func launch([]string) int {
	fmt.Fprintln(os.Stderr, "Apptainer runs only on Linux")
	return 2
}
