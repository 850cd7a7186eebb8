package podspec

// RowsNoting returns the paths of the fields whose cell has a note that matches, each with its row's text.
func (s Support) RowsNoting(matches func(note string) bool) map[string]string {
	rows := map[string]string{}
	eachField(podSchema(), func(f *specField) {
		if matches(s.cellOf(f).note) {
			rows[f.path] = fieldsInMarkdown(f.row.fields)
		}
	})
	return rows
}
