//! Tests of the kernels' code, the layouts, the lane functions and the registry.

mod assembly;
mod functions;
mod layout;

#[test]
fn the_docs_hold_the_registrys_table_of_types() {
    let table = vttc_kernels::registry::markdown_table();
    assert!(include_str!("../../../docs/models.md").contains(&table), "put this in docs/models.md:\n{table}");
}
