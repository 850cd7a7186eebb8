package podspec

import "strings"

// Expand replaces each $(NAME) that lookup knows, and each $$ with $. All else
// stays as it is, and values are not expanded again.
func Expand(text string, lookup func(name string) (string, bool)) string {
	var out strings.Builder
	// Knowing the last bracket spares a search for it at every unclosed "$(".
	tail := len(text) - strings.LastIndexByte(text, ')')
	for {
		before, after, found := strings.Cut(text, "$")
		out.WriteString(before)
		switch {
		case !found:
			return out.String()
		case strings.HasPrefix(after, "(") && len(after) > tail:
			var name string
			name, text, _ = strings.Cut(after[1:], ")")
			value, known := lookup(name)
			if !known {
				value = "$(" + name + ")"
			}
			out.WriteString(value)
		default:
			out.WriteByte('$')
			text = strings.TrimPrefix(after, "$")
		}
	}
}
